# A project of its own, for an installed Tessera or `tile` alone:
#   cmake -S examples/tile -B build-tile -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-tile
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
endif()
project(tile_examples LANGUAGES CXX CUDA)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tessera-tile 0.1 REQUIRED)
endif()

foreach(name first_gemm custom_epilogue custom_kernel)
  add_executable(${name} ${name}.cu)
  target_link_libraries(${name} PRIVATE tessera::tile)
endforeach()
