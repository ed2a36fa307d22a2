# The catalogue and tile-profile. Neither is part of the engine, but built beside it, tile-profile can also tune it.

if(NOT TARGET tessera_cuda)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
  endif()
  enable_language(CUDA)
  # Debian 12's CMake does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
elseif(NOT TESSERA_CUDA)
  message(FATAL_ERROR "TESSERA_TILE_TOOLS needs TESSERA_CUDA=ON, or a build of the folder tile alone")
endif()

find_library(cudart_archive libcudart_static.a HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
find_path(cublas_headers cublasLt.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} REQUIRED)
find_library(cublas_library NAMES cublasLt libcublasLt.so.13 HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)

add_library(tessera_tile_catalogue STATIC catalogue/catalogue.cpp catalogue/half.cu catalogue/narrow.cu catalogue/wide.cu)
add_library(tessera::tile_catalogue ALIAS tessera_tile_catalogue)
set_target_properties(tessera_tile_catalogue PROPERTIES EXPORT_NAME tile_catalogue POSITION_INDEPENDENT_CODE ON)
target_include_directories(tessera_tile_catalogue PRIVATE .)
target_link_libraries(tessera_tile_catalogue PUBLIC tessera_tile PRIVATE ${cudart_archive} pthread dl rt)

add_library(tessera_tile_problem STATIC profile/problem.cu)
target_include_directories(tessera_tile_problem PUBLIC .)
target_include_directories(tessera_tile_problem SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(tessera_tile_problem PUBLIC tessera_tile_catalogue)

add_executable(tile-profile profile/cublas.cpp profile/flags.cpp profile/kernels.cpp profile/main.cpp)
set_target_properties(tile-profile PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(tile-profile SYSTEM PRIVATE ${cublas_headers})
target_link_libraries(tile-profile PRIVATE tessera_tile_problem ${cublas_library})

if(TARGET tessera_cuda)
  target_sources(tile-profile PRIVATE profile/engine_fit.cpp profile/engine_sweep.cpp)
  target_include_directories(tile-profile PRIVATE ${root}/bench)
  target_compile_definitions(tile-profile PRIVATE TESSERA_WITH_ENGINE)
  target_link_libraries(tile-profile PRIVATE tessera_cuda)
endif()

install(TARGETS tessera_tile_catalogue EXPORT tile COMPONENT cpp)
install(TARGETS tile-profile COMPONENT cpp)
