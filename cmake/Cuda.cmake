# How kernels are compiled: for Hopper unless a target says otherwise, with the runtime linked statically. Warnings and
# spills are errors.

set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/nvcc_strict.sh ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)

# Debian 12's CMake does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)

set(nvcc_flags --expt-relaxed-constexpr --Werror=all-warnings -Xptxas=--warn-on-spills)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
