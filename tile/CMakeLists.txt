# tessera::tile, and on request its catalogue and tile-profile. This folder is also a project of its own, which needs
# none of the engine's dependencies.
cmake_minimum_required(VERSION 3.25)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(tessera-tile VERSION 0.1.0 LANGUAGES CXX)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
endif()

option(TESSERA_TILE_TOOLS "Build tile's catalogue and tile-profile, which needs cuBLAS" OFF)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH root)

add_library(tessera_tile INTERFACE)
add_library(tessera::tile ALIAS tessera_tile)
set_target_properties(tessera_tile PROPERTIES EXPORT_NAME tile)
target_include_directories(tessera_tile INTERFACE $<BUILD_INTERFACE:${root}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(tessera_tile INTERFACE cxx_std_20)
# That feature does not reach .cu files in Debian 12's CMake, which does not know that nvcc has C++20.
target_compile_options(tessera_tile INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>
  $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<NOT:$<BOOL:$<TARGET_PROPERTY:CUDA_STANDARD>>>>:-std=c++20>)
install(TARGETS tessera_tile EXPORT tile COMPONENT cpp)

if(TESSERA_TILE_TOOLS)
  include(Tools.cmake)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tessera-tile)
write_basic_package_version_file(tessera-tile-config-version.cmake COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)
install(EXPORT tile FILE tessera-tile-config.cmake NAMESPACE tessera:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tessera-tile-config-version.cmake DESTINATION ${package_folder} COMPONENT cpp)
install(DIRECTORY ${root}/include/tessera/tile ${root}/include/tessera/detail
  DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tessera COMPONENT cpp)
install(FILES ${root}/include/tessera/error.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tessera COMPONENT cpp)
install(FILES ${root}/LICENSE TYPE DOC COMPONENT cpp)
