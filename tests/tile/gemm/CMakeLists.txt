add_library(tile_gemm_checks OBJECT check.cpp gemm_test.cpp)
target_compile_options(tile_gemm_checks PRIVATE -O1)
target_include_directories(tile_gemm_checks SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(tile_gemm_checks PUBLIC tessera::tile GTest::gtest_main)

tessera_test(tile_gemm SOURCES common_variants.cu plan_test.cpp USES tile_gemm_checks)

# The long tail of types and layouts, which test_gemm.py builds for `make acceptance`. Each target has a program of its
# own, since what a call of gemm() compiles to depends on it.
function(tile_gemm_program name architecture)
  add_executable(tile_gemm_${name}_test EXCLUDE_FROM_ALL ${ARGN})
  set_target_properties(tile_gemm_${name}_test PROPERTIES CUDA_ARCHITECTURES ${architecture})
  target_link_libraries(tile_gemm_${name}_test PRIVATE tile_gemm_checks)
endfunction()

tile_gemm_program(sm90 90a-real hopper_variants.cu default_variants.cu)
tile_gemm_program(sm89 89-virtual ada_variants.cu)
tile_gemm_program(sm80 80-virtual sm80_variants.cu)
tile_gemm_program(sm75 75-virtual turing_variants.cu)

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/tile ${PROJECT_BINARY_DIR}/examples/tile)
