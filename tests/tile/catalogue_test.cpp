// The catalogue as a program without a CUDA compiler uses it, and the check by which tile-profile judges its kernels.
#include "tessera/tile/catalogue.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "profile/problem.h"
#include "tessera/tile/types.h"
#include "tessera/tile/utilities.h"

namespace tessera::tile {
namespace {

class Catalogue : public testing::Test {
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
  }
};

HostTensor<bf16, AnyMajor> random_matrix(Coord extent, bool by_columns, uint64_t seed) {
  HostTensor<bf16, AnyMajor> matrix(extent, AnyMajor::packed(extent, by_columns ? Major::column : Major::row));
  fill(matrix.view(), Uniform{seed, -3, 3, true});
  return matrix;
}

template <class Void>
AnyMatrix<Void> describe(DeviceTensor<bf16, AnyMajor>& tensor) {
  return {ElementType::bf16, tensor.view().data, tensor.view().layout, tensor.view().extent};
}

TEST_F(Catalogue, FindsAndRunsAKernelForEveryOrderAndAlignment) {
  for (const int32_t depth : {64, 67}) {
    for (int orders = 0; orders < 8; ++orders) {
      auto a = random_matrix({40, depth}, orders & 1, 1), b = random_matrix({depth, 72}, orders & 2, 2);
      auto d = random_matrix({40, 72}, orders & 4, 3);
      DeviceTensor device_a(a), device_b(b), device_d(d);
      GemmCall call{.a = describe<const void>(device_a),
                    .b = describe<const void>(device_b),
                    .d = describe<void>(device_d),
                    .options = {.alpha = 2, .beta = -1, .split = {orders % 3 == 0 ? 2 : 1}}};
      const CatalogueEntry* entry = find_gemm(call);
      ASSERT_NE(entry, nullptr);
      call.options.workspace_bytes = entry->workspace_bytes(call);
      profile::Bytes workspace(call.options.workspace_bytes);
      call.options.workspace = workspace.data();
      ASSERT_STREQ(entry->run(call).error, nullptr);
      reference_gemm<float>(a.view(), b.view(), d.view(), d.view(), {.alpha = 2, .beta = -1});
      EXPECT_TRUE(equal(device_d.to_host().view(), d.view())) << entry->name << ", orders " << orders;
    }
  }
}

TEST_F(Catalogue, ReachesElementsPast32Bits) {
  constexpr int32_t side = 264;
  constexpr int64_t stride = (int64_t{1} << 24) + 64, line_bytes = side * sizeof(bf16);
  size_t free_bytes = 0, total_bytes = 0;
  cudaMemGetInfo(&free_bytes, &total_bytes);
  if (free_bytes < (side + 8) * stride * sizeof(bf16)) GTEST_SKIP() << "it needs 9 GB of the GPU's memory";
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  // The lines of all three matrices lie side by side.
  profile::Bytes memory(side * stride * sizeof(bf16));
  bf16* const wide_a = static_cast<bf16*>(memory.data());
  bf16 *const wide_b = wide_a + side, *const wide_d = wide_b + side;
  const auto spread = [&](bf16* to, auto& from) {
    return cudaMemcpy2D(to, stride * sizeof(bf16), from.view().data, line_bytes, line_bytes, side, cudaMemcpyDefault);
  };
  for (const CatalogueEntry& entry : catalogue()) {
    for (int orders = 0; orders < 8 && entry.operands == ElementType::bf16; ++orders) {
      auto a = random_matrix({side, side}, orders & 1, 1), b = random_matrix({side, side}, orders & 2, 2);
      auto d = random_matrix({side, side}, false, 3), found = d;
      ASSERT_EQ(spread(wide_a, a) | spread(wide_b, b) | spread(wide_d, d), cudaSuccess);
      const GemmCall call{.a = {ElementType::bf16, wide_a, {stride, a.view().layout.order}, {side, side}},
                          .b = {ElementType::bf16, wide_b, {stride, b.view().layout.order}, {side, side}},
                          .d = {ElementType::bf16, wide_d, {stride, Major::row}, {side, side}},
                          .options = {.beta = orders & 4 ? 1.0 : 0.0}};
      if (entry.config.kernel == GemmKernel::hopper && major != 9) continue;
      ASSERT_STREQ(entry.run(call).error, nullptr);
      cudaMemcpy2D(found.view().data, line_bytes, wide_d, stride * sizeof(bf16), line_bytes, side, cudaMemcpyDefault);
      reference_gemm<float>(a.view(), b.view(), d.view(), d.view(), {.beta = orders & 4 ? 1.f : 0.f});
      EXPECT_TRUE(equal(found.view(), d.view())) << entry.name << ", orders " << orders;
    }
  }
}

TEST_F(Catalogue, ACallThatNoKernelFitsFindsNothing) {
  const CatalogueEntry& first = catalogue()[0];
  const profile::Problem problem(first, {64, 64, 64});
  GemmCall call = problem.call();
  call.b.type = ElementType::int8;
  EXPECT_EQ(find_gemm(call), nullptr);
  EXPECT_FALSE(first.run(call));
  call = problem.call();
  call.b.extent.row = 32;
  EXPECT_EQ(find_gemm(call), nullptr);
  call = problem.call();
  call.c = {};
  call.options.batch.c.stride = 64;
  EXPECT_STREQ(first.run(call).error, "batch.c needs a C.");
}

TEST_F(Catalogue, TheForcedPathPassesOverHoppersKernels) {
  const profile::Problem problem(catalogue()[0], {64, 64, 64});
  setenv("TESSERA_GPU_PATH", "sm80", 1);
  const CatalogueEntry* entry = find_gemm(problem.call());
  unsetenv("TESSERA_GPU_PATH");
  ASSERT_NE(entry, nullptr);
  EXPECT_EQ(entry->name, "sm80_bf16");
}

TEST_F(Catalogue, TheProfilersCheckCatchesAMissingProductOrRow) {
  for (const CatalogueEntry& entry : catalogue()) {
    if (entry.config.kernel == GemmKernel::hopper) continue;
    profile::Problem problem(entry, {600, 64, 256});
    const auto passes = [&](int32_t num_rows, int32_t depth) {
      GemmCall call = problem.call();
      call.a.extent = {num_rows, depth};
      call.b.extent.row = depth;
      call.c.extent.row = call.d.extent.row = num_rows;
      return problem.verify([&] { EXPECT_STREQ(entry.run(call).error, nullptr); });
    };
    EXPECT_TRUE(passes(600, 256)) << entry.name;
    EXPECT_FALSE(passes(599, 256) || passes(600, 255)) << entry.name;
  }
}

}  // namespace
}  // namespace tessera::tile
