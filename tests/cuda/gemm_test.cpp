// The GEMM's packing and plans, which need no GPU. tests/ops checks its results.
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "cuda/gemm_plan.h"
#include "cuda/packed_weight.h"

namespace tessera::cuda {
namespace {

constexpr Chip h100{3.35e6, 1980, {0, 132, 66, 39, 30, 22, 17, 15, 15}};

const std::vector<Quantization> modes{{},
                                      {Codes::fp8, InputCodes::fp8},
                                      {Codes::fp8, InputCodes::fp8, false, 128},
                                      {Codes::int8, InputCodes::int8},
                                      {Codes::int8, InputCodes::none, false, 64},
                                      {Codes::int4, InputCodes::none, true, 96},
                                      {Codes::int4, InputCodes::fp8, true, 256}};

TEST(WeightBlock, HoldsEveryCodeAndScaleExactlyOnce) {
  for (const Quantization& mode : modes) {
    const BlockFormat format = block_format(mode);
    std::set<int> offsets;
    for (int row = 0; row < 64; ++row) {
      std::set<int> columns;
      for (int word = 0; word < format.words_per_row(); ++word) {
        offsets.insert(format.word_offset_bytes(row, word));
        for (int place = 0; place < format.codes_per_word(); ++place) columns.insert(format.column(word, place));
      }
      for (int index = 0; index < format.scales_per_row; ++index) offsets.insert(format.scale_offset_bytes(row, index));
      ASSERT_EQ(std::ssize(columns), format.depth());
      ASSERT_EQ(*columns.rbegin(), format.depth() - 1);
    }
    EXPECT_EQ(std::ssize(offsets), format.bytes() / 4);
    EXPECT_EQ(*offsets.rbegin(), format.bytes() - 4);
  }
}

TEST(PackedWeight, GivesEveryRowOfEveryExpertAPlaceInItsOwnBands) {
  for (const bool gated : {false, true}) {
    const Weight weight{.num_outputs = 122, .num_inputs = 72, .gated = gated, .num_experts = 3};
    std::set<int32_t> rows;
    for (int row = 0; row < 3 * 122; ++row) {
      rows.insert(packed_row(weight, row));
      ASSERT_EQ(packed_row(weight, row) / 64 / blocks_of(weight).num_bands, row / 122);
    }
    EXPECT_EQ(rows.size(), 3 * 122);
  }
}

TEST(PackedWeight, ATablesOffsetsDoNotWrapAt32Bits) {
  EXPECT_EQ(table_offset({.num_inputs = 16384}, 262144, 0), int64_t{1} << 32);
}

TEST(ExpertTiles, CoverEachExpertsRowsOnceInEveryColumn) {
  const std::vector<int32_t> counts{0, 0, 33, 1, 0, 16, 70, 0};
  const auto num_experts = static_cast<int32_t>(counts.size());
  tile::detail::ExpertTiles list{};
  for (int expert = 0; expert < num_experts; ++expert) {
    list.first_rows[expert + 1] = list.first_rows[expert] + counts[expert];
    list.first_tile_rows[expert + 1] = list.first_tile_rows[expert] + ceil_div(counts[expert], 16);
  }
  std::vector<int> covered(size_t{120} * 3);
  for (int index = 0; index < 3 * list.first_tile_rows[num_experts]; ++index) {
    const auto [origin, end_row, expert] = list.find(index, num_experts, 3, 16);
    ASSERT_GE(origin.row, list.first_rows[expert]);
    ASSERT_EQ(end_row, list.first_rows[expert + 1]);
    for (int row = origin.row; row < std::min(origin.row + 16, end_row); ++row) ++covered.at(row * 3 + origin.column);
  }
  EXPECT_EQ(covered, std::vector<int>(covered.size(), 1));
}

TEST(GemmPlan, IsAlwaysOneThatCanLaunch) {
  const Chip small_clusters_only{1e6, 1000, {0, 16, 8}};
  std::mt19937 random(1);
  const auto size = [&](int bits) { return static_cast<int32_t>(1 + random() % (2 << random() % bits)); };
  for (int trial = 0; trial < 5000; ++trial) {
    const Chip& chip = trial % 2 == 0 ? h100 : small_clusters_only;
    const BlockedWeight weight = blocks_of({.num_outputs = size(17),
                                            .num_inputs = 8 * size(11),
                                            .quantization = modes[trial % modes.size()],
                                            .num_experts = trial % 3 == 0 ? size(7) : 1});
    const GemmPlan plan = plan_gemm(size(14), weight, chip);
    const int cluster = plan.num_splits * gemm_instances.at(plan.instance).multicast;
    ASSERT_TRUE(is_compiled(weight.format.kind, gemm_instances[plan.instance]));
    ASSERT_LE(plan.num_splits, weight.num_steps);
    ASSERT_GT(chip.max_clusters.at(cluster), 0);
    ASSERT_TRUE(cluster == 1 || weight.num_experts == 1);
  }
}

TEST(GemmPlan, SpreadsADecodeOverTheChipAndGivesAPrefillTheLargestTile) {
  const BlockedWeight down = blocks_of({.num_outputs = 4096, .num_inputs = 14336});
  const GemmPlan decode = plan_gemm(8, down, h100), prefill = plan_gemm(8192, down, h100);
  const int num_blocks = 4096 / gemm_instances[decode.instance].columns * decode.num_splits;
  EXPECT_TRUE(num_blocks >= 96 && num_blocks <= 132) << num_blocks;
  EXPECT_EQ(gemm_instances[prefill.instance].rows, 256);
  EXPECT_EQ(prefill.num_splits, 1);
}

}  // namespace
}  // namespace tessera::cuda
