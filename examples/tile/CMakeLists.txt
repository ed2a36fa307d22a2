# A project of its own, for an installed Tessera:
#   cmake -S examples/tile -B build-tile -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-tile
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
endif()
project(tile_examples LANGUAGES CXX CUDA)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tessera 0.1 REQUIRED)
  # Debian 12's CMake does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
endif()

foreach(name first_gemm custom_epilogue custom_kernel)
  add_executable(${name} ${name}.cu)
  target_link_libraries(${name} PRIVATE tessera::tile)
endforeach()
