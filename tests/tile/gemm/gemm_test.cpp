// Puts each Variant of a program through every size, alignment and mode.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "check.h"

namespace tessera::tile::test {
namespace {

std::vector<Variant>& variants() {
  static std::vector<Variant> all;
  return all;
}

class Gemm : public testing::TestWithParam<Variant> {
 protected:
  void SetUp() override {
    int major = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess) GTEST_SKIP() << "no GPU";
  }

  static bool is(GemmKernel kernel) { return GetParam().config.kernel == kernel; }
  static bool is(Entry entry) { return GetParam().entry == entry; }

  static std::string run(Case test) {
    for (Size& size : test.sizes) size.n = is(Entry::gemv) ? 1 : size.n;
    return check(GetParam(), test);
  }

  // What TMA cannot read is refused by name if the Hopper kernel was asked for.
  static void expect_right_without_tma(const Case& test) {
    const std::string fault = run(test);
    if (is(GemmKernel::hopper)) {
      EXPECT_TRUE(fault.starts_with("refused: The Hopper kernel needs")) << fault;
    } else {
      EXPECT_EQ(fault, "");
    }
  }
};

TEST_P(Gemm, IsExactInEveryOrder) {
  for (const unsigned order : {0b0010, 0b0000, 0b1101, 0b0111, 0b1010}) {
    EXPECT_EQ(run({.sizes = {{144, 288, 256}}, .column_major = order, .scaled = order % 2 == 1}), "") << order;
  }
}

TEST_P(Gemm, IsExactAtRaggedEdges) {
  for (const Size size : {Size{1, 1, 2}, {261, 77, 190}, {40, 264, 1160}, {3, 5, 0}, {0, 5, 8}}) {
    EXPECT_EQ(run({.sizes = {size}}), "") << size.m;
    EXPECT_EQ(run({.sizes = {size}, .column_major = 0b1101, .scaled = true, .in_place = true}), "") << size.m;
  }
}

TEST_P(Gemm, IsExactAtAnyAlignment) {
  for (const unsigned order : {0b0010, 0b1101}) {
    expect_right_without_tma({.sizes = {{131, 70, 275}}, .alignment = Alignment::none, .column_major = order});
    expect_right_without_tma(
        {.sizes = {{67, 259, 33}}, .alignment = Alignment::packed, .column_major = order, .scaled = true});
  }
}

TEST_P(Gemm, KeepsThePrecisionOfItsSums) {
  if (GetParam().a.is_integer && GetParam().b.is_integer) GTEST_SKIP() << "integers are held to be exact";
  EXPECT_EQ(run({.sizes = {{72, 136, 200}}, .fractions = true}), "");
}

TEST_P(Gemm, RunsBatches) {
  const std::vector<Size> sizes(3, {80, 136, 96});
  EXPECT_EQ(run({.sizes = sizes}), "");
  EXPECT_EQ(run({.sizes = sizes, .column_major = 0b1110, .scaled = true, .shares_b = !is(Entry::grouped)}), "");
  expect_right_without_tma({.sizes = sizes, .scaled = true, .in_place = true, .pointers = true});
  expect_right_without_tma({.sizes = sizes, .alignment = Alignment::none, .column_major = 0b1000, .pointers = true});
}

TEST_P(Gemm, SplitsItsDepth) {
  for (const GemmSplit split : {GemmSplit{3, false}, {3, true}, {70, false}, {70, true}}) {
    const std::string fault = run({.sizes = std::vector<Size>(2, {70, 100, 520}),
                                   .column_major = split.count == 3 ? 0b1110u : 0b0010u,
                                   .scaled = true,
                                   .split = split});
    if (is(Entry::gemm) && !is(GemmKernel::gemv)) {
      EXPECT_EQ(fault, "") << split.count << (split.parallel ? " parallel" : " serial");
    } else {
      EXPECT_TRUE(fault.ends_with("no split.")) << fault;
    }
  }
}

// Persistent blocks take several tiles each, and the automatic choice takes its largest tile.
TEST_P(Gemm, FillsTheChip) {
  if (is(Entry::grouped)) {
    std::vector<Size> sizes = {{1, 1, 1}, {0, 9, 9}, {9, 9, 0}, {700, 650, 24}};
    for (int32_t i = 1; i < 90; ++i) sizes.push_back({i * 37 % 300, i * 53 % 280, i * 8 % 56 + i % 2});
    EXPECT_EQ(run({.sizes = sizes, .scaled = true}), "");
  } else if (is(GemmKernel::automatic) || (is(GemmKernel::hopper) && GetParam().config.tile == Coord{})) {
    EXPECT_EQ(run({.sizes = {{2040, 4000, 16}}}), "");
    EXPECT_EQ(run({.sizes = {{1100, 1500, 16}}, .scaled = true}), "");
  } else {
    EXPECT_EQ(run({.sizes = std::vector<Size>(150, {20, 40, 160})}), "");
  }
}

TEST_P(Gemm, FollowsTheEnvironment) {
  if (!is(GemmKernel::automatic) || !is(Entry::gemm)) GTEST_SKIP() << "only the automatic choice reads it";
  const char* before = std::getenv("TESSERA_GPU_PATH");
  const std::string kept = before != nullptr ? before : "";
  setenv("TESSERA_GPU_PATH", "SM80", 1);
  EXPECT_EQ(run({.sizes = {{200, 300, 136}}, .scaled = true}), "");
  setenv("TESSERA_GPU_PATH", "sm70", 1);
  EXPECT_EQ(run({.sizes = {{8, 8, 8}}}), "refused: TESSERA_GPU_PATH must be sm80 or sm90, or unset.");
  setenv("TESSERA_GPU_PATH", kept.c_str(), 1);
}

INSTANTIATE_TEST_SUITE_P(Tile, Gemm, testing::ValuesIn(variants()), [](const auto& test) { return test.param.name; });

}  // namespace

void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

bool add_variant(const Variant& variant) {
  variants().push_back(variant);
  return true;
}

}  // namespace tessera::tile::test
