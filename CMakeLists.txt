cmake_minimum_required(VERSION 3.25)
project(tessera VERSION 0.1.0 LANGUAGES CXX)

option(TESSERA_CUDA "Build the GPU back end" OFF)
option(TESSERA_TESTS "Build the tests and kernel benchmarks" OFF)
option(TESSERA_PYTHON "Build the Python package, into python/ of the build folder" OFF)
set(TESSERA_SANITIZE "" CACHE STRING "A value for -fsanitize=, in a build without CUDA")
option(TESSERA_FUZZ "Build the fuzzers, with Clang's libFuzzer" OFF)

if(SKBUILD)
  include(python/wheel.cmake)
endif()
include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
if(TESSERA_CUDA)
  include(cmake/Cuda.cmake)
endif()

# Each layer may use only those before it.
set(layers base text grammar checkpoint ops cpu cuda model schedule runner ranks engine calibrate protocol api server cli)
foreach(layer IN LISTS layers)
  add_subdirectory(src/${layer})
endforeach()

add_subdirectory(tile)
include(cmake/Install.cmake)

if(TESSERA_PYTHON)
  add_subdirectory(python)
endif()

if(TESSERA_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  # Some layers are tested only from Python.
  foreach(layer IN LISTS layers ITEMS tile)
    if(EXISTS ${PROJECT_SOURCE_DIR}/tests/${layer}/CMakeLists.txt)
      add_subdirectory(tests/${layer})
    endif()
  endforeach()
  add_subdirectory(bench)
  add_subdirectory(examples/cpp)
endif()

if(TESSERA_TESTS OR TESSERA_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
