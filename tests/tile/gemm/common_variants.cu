// Every kernel and every mode once. The other types and layouts are in the programs that `make acceptance` builds.
#include <gtest/gtest.h>

#include <cstdlib>

#include "epilogues.cuh"

namespace tessera::tile::test {

const bool common_variants[] = {
    add<automatic, Rows<bf16>, Columns<bf16>, Rows<bf16>>("automatic_bf16"),
    add<hopper, Rows<bf16>, Columns<bf16>, Either<bf16>>("hopper_bf16"),
    add<sm80, Rows<bf16>, Columns<bf16>, Either<bf16>>("sm80_bf16"),
    add<hopper, Rows<fp8_e4m3>, Columns<fp8_e4m3>, Either<float>, With<void, Stamp>>("hopper_e4m3"),
    add<small(sm80), Either<int8_t>, Either<int8_t>, Either<int8_t>>("sm80_int8_to_int8"),
    add<small(wmma), Rows<fp16>, Rows<fp16>, Rows<float>, With<void, Affine>>("wmma_fp16_affine"),
    add<conjugating(small(simt), true, false), Rows<Complex<float>>, Rows<Complex<float>>, Rows<Complex<float>>>(
        "simt_complex_conjugate_a"),
    add<small(sm80), Rows<fp16>, Rows<fp16>, Columns<float>, With<void, Stamp, Entry::grouped>>("grouped_fp16"),
    add<automatic, Either<bf16>, Columns<bf16>, Rows<float>, With<void, Stamp, Entry::gemv>>("gemv_bf16"),
    add<automatic, Either<fp16>, Rows<fp16>, Either<float>, With<void, Stamp, Entry::reduction>>("reduction_fp16"),
};

namespace {

TEST(GemmOptions, ABatchThatWouldBeIgnoredIsRefused) {
  const TensorView matrix{reinterpret_cast<bf16*>(4096), RowMajor{8}, {8, 8}};
  const TensorView columns{matrix.data, ColumnMajor{8}, {8, 8}};
  EXPECT_STREQ(gemm(matrix, columns, matrix, {.batch = {.c = {.stride = 64}}}).error, "batch.c needs a C.");

  using Halves = TensorRef<const fp16, RowMajor>;
  const GemmGroup<Halves, Halves, TensorRef<float, RowMajor>>* const groups = nullptr;
  EXPECT_STREQ(grouped_gemm<small(sm80)>(groups, 0, {.batch = {.b = {.stride = 64}}}).error,
               "A grouped GEMM takes no batch and no split.");
}

// Of the kernel that gemm() would launch. It is only captured, so its operands need not exist.
int threads_with_path(const char* path) {
  setenv("TESSERA_GPU_PATH", path, 1);
  auto* const nowhere = reinterpret_cast<bf16*>(4096);
  const TensorView rows{nowhere, RowMajor{2048}, {2048, 2048}};
  const TensorView columns{nowhere, ColumnMajor{2048}, {2048, 2048}};
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeRelaxed);
  EXPECT_STREQ(gemm(rows, columns, rows, {.stream = cudaStreamPerThread}).error, nullptr);
  cudaStreamEndCapture(cudaStreamPerThread, &graph);
  cudaGraphNode_t node = nullptr;
  size_t num_nodes = 1;
  cudaGraphGetNodes(graph, &node, &num_nodes);
  cudaKernelNodeParams launch{};
  EXPECT_EQ(cudaGraphKernelNodeGetParams(node, &launch), cudaSuccess);
  cudaGraphDestroy(graph);
  return launch.blockDim.x;
}

TEST(GemmChoice, TheForcedPathPassesOverHoppersKernel) {
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (major != 9) GTEST_SKIP() << "no Hopper GPU";
  const char* before = std::getenv("TESSERA_GPU_PATH");
  const std::string kept = before != nullptr ? before : "";
  EXPECT_EQ(threads_with_path(""), 3 * 128);
  EXPECT_EQ(threads_with_path("sm80"), 8 * 32);
  setenv("TESSERA_GPU_PATH", kept.c_str(), 1);
}

}  // namespace
}  // namespace tessera::tile::test
