cmake_minimum_required(VERSION 3.25)
project(tessera VERSION 0.1.0 LANGUAGES CXX)

option(TESSERA_CUDA "Build the Hopper back end" OFF)
option(TESSERA_TESTS "Build the tests and kernel benchmarks" OFF)

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)

# Each layer may use only those before it.
set(layers base text checkpoint ops cpu cuda model schedule runner engine protocol cli)
foreach(layer IN LISTS layers)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()

if(TESSERA_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  foreach(layer IN LISTS layers ITEMS tile)
    if(EXISTS ${PROJECT_SOURCE_DIR}/tests/${layer}/CMakeLists.txt)
      add_subdirectory(tests/${layer})
    endif()
  endforeach()
  if(EXISTS ${PROJECT_SOURCE_DIR}/bench/CMakeLists.txt)
    add_subdirectory(bench)
  endif()
endif()
