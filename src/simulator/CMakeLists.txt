add_compile_options(-Wall)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

# add_driver(TARGET VERSION FOLDER). An older driver lacks symbols, so each is a library of its own.
function(add_driver target version folder)
  add_library(${target} SHARED
    callbacks.c contexts.c control.c devices.c graphs.c kernels.c memory.c streams.c unsupported.c)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME cuda SUFFIX ".so.1" LIBRARY_OUTPUT_DIRECTORY ${target})
  target_compile_definitions(${target} PRIVATE DRIVER_VERSION=${version})
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${target} DESTINATION threadctx/testing/${folder})
endfunction()

add_driver(simulated_driver 13000 lib)
add_driver(driver_11_4 11040 lib/cuda-11.4)
add_driver(driver_12_0 12000 lib/cuda-12.0)
add_driver(driver_12_4 12040 lib/cuda-12.4)

add_library(cuda SHARED alias.c)
add_library(cublas SHARED cublas.c)
add_library(nvrtc SHARED nvrtc.c)
target_link_libraries(cuda PRIVATE simulated_driver)
target_link_libraries(cublas PRIVATE simulated_driver)

install(TARGETS cuda cublas nvrtc DESTINATION threadctx/testing/lib)
