cmake_minimum_required(VERSION 3.18)
project(threadctx LANGUAGES C)

option(THREADCTX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
if(THREADCTX_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g -O1)
  add_link_options(-fsanitize=address,undefined)
else()
  add_compile_options(-O2 -fno-plt)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

file(GLOB declarations src/threadctx/*.pxd)

# add_extension(NAME [C sources...]) builds threadctx.NAME from src/threadctx/NAME.pyx.
function(add_extension name)
  set(source ${PROJECT_SOURCE_DIR}/src/threadctx/${name}.pyx)
  add_custom_command(
    OUTPUT ${name}.c
    COMMAND Python::Interpreter -m cython -3 --module-name threadctx.${name}
            -X freethreading_compatible=True,auto_pickle=False,binding=False
            -I ${PROJECT_SOURCE_DIR}/src -o ${name}.c ${source}
    DEPENDS ${source} ${declarations}
    VERBATIM)
  python_add_library(${name} MODULE WITH_SOABI ${name}.c ${ARGN})
  target_include_directories(${name} PRIVATE src/native)
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} DESTINATION threadctx)
endfunction()

add_extension(_cuda src/native/loader.c)
add_extension(_gpuarray src/native/gpuarray.c)
foreach(name _calls _entries _repair _scope _steps _stream_calls _target)
  add_extension(${name})
endforeach()

add_subdirectory(src/simulator)
