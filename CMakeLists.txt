cmake_minimum_required(VERSION 3.18)
project(threadctx LANGUAGES C)

option(THREADCTX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(THREADCTX_OPTIMIZE 2 CACHE STRING "The compiler's -O level")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
if(THREADCTX_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g -O${THREADCTX_OPTIMIZE})
  add_link_options(-fsanitize=address,undefined)
else()
  add_compile_options(-O${THREADCTX_OPTIMIZE} -fno-plt)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

file(GLOB_RECURSE declarations threadctx/*.pxd)
set(declarations_hash "")
foreach(file ${declarations})
  file(SHA256 ${file} hash)
  string(APPEND declarations_hash ${hash})
endforeach()

# Cython's output suits every Python, so builds that name one THREADCTX_C_CACHE share it.
set(c_cache $ENV{THREADCTX_C_CACHE})
if(NOT c_cache)
  set(c_cache ${PROJECT_BINARY_DIR})
endif()

# add_extension(FOLDER NAME [C sources...]) builds threadctx/FOLDER/NAME.pyx, to lie beside it.
function(add_extension folder name)
  set(source ${PROJECT_SOURCE_DIR}/threadctx/${folder}/${name}.pyx)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source} ${declarations})
  file(SHA256 ${source} hash)
  string(SHA256 hash ${folder}${hash}${declarations_hash})
  set(generated ${c_cache}/${name}-${hash}.c)
  if(NOT EXISTS ${generated})
    add_custom_command(
      OUTPUT ${generated}
      COMMAND Python::Interpreter -m cython -3
              -X freethreading_compatible=True,auto_pickle=False,binding=False
              -X embedsignature=True,embedsignature.format=clinic
              -I ${PROJECT_SOURCE_DIR} -o ${name}.c ${source}
      COMMAND ${CMAKE_COMMAND} -E copy ${name}.c ${generated}
      VERBATIM)
  endif()
  python_add_library(${name} MODULE WITH_SOABI ${generated} ${ARGN})
  target_include_directories(${name} PRIVATE src/driver src/gpuarray src/watch threadctx/_scope
                                             threadctx/${folder})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} DESTINATION threadctx/${folder})
endfunction()

add_extension(_driver cuda_api src/driver/loader.c)
add_extension(_driver graphs src/driver/priorities.c)
add_extension(_watch listener src/watch/listener.c src/watch/python_stack.c)
add_extension(_libraries/theano native src/gpuarray/gpuarray.c src/gpuarray/opencl.c)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/threadctx threadctx/*.pyx)
foreach(source ${sources})
  get_filename_component(folder ${source} DIRECTORY)
  get_filename_component(name ${source} NAME_WE)
  if(NOT TARGET ${name})
    add_extension(${folder} ${name})
  endif()
endforeach()

add_subdirectory(src/simulator)
