// The options of `rope_angles` and `rope_store`.
#include <algorithm>

#include "ops/attention_check.h"

namespace tessera::conformance {
namespace {

void check_store(Device& device, AttentionCase scenario) {
  scenario.sequences = {{0, 9}, {60, 7}, {2, 1}};
  scenario.padding = 3;
  check_attention(device, scenario);
}

TEST_P(Ops, RopeStoreNormalizesAndRotates) {
  for (const int size : {64, 96, 128, 256}) {
    for (const auto& [rotated, normalize] : {std::pair{size, false}, {0, true}, {size, true}}) {
      check_store(device(), {.heads = {3, 1, size}, .rotated = rotated, .normalize = normalize});
    }
  }
}

TEST_P(Ops, RopeStorePairsAtAnyDistanceInPartOfAHead) {
  struct Rotation {
    int size, rotated, pair_distance;
  };
  // GPT-J, Pythia, GPT-NeoX, Phi-4-mini, GLM-4 GLM with two positions, and neighbours in no whole number of eights.
  for (const auto [size, rotated, pair_distance] :
       {Rotation{256, 64, 1}, {80, 20, 0}, {96, 24, 0}, {128, 96, 0}, {128, 64, 1}, {128, 128, 32}, {80, 20, 1}}) {
    for (const bool normalize : {false, true}) {
      check_store(device(),
                  {.heads = {2, 2, size}, .rotated = rotated, .pair_distance = pair_distance, .normalize = normalize});
    }
  }
}

TEST_P(Ops, RopeStoreQuantizesKeysAfterRotatingThem) {
  for (const DType codes : {DType::fp8, DType::int8}) {
    check_store(device(), {.heads = {4, 2, 128}, .rotated = 128, .normalize = true, .kv_dtype = codes});
    check_store(device(), {.heads = {2, 2, 80}, .rotated = 20, .kv_dtype = codes});
  }
}

TEST_P(Ops, RopeAnglesFollowEachSlicesFrequenciesAndPrefix) {
  constexpr int half = 10;
  constexpr float magnitude = 1.25f;
  Random random(1);
  const std::vector<float> frequencies[] = {random.values(half, 1), random.values(half, 1)};
  const StepSpec step{.slices = {{.row = 0, .tokens = {1, 1, 1, 1, 1}, .prefix_keys = 3},
                                 {.row = 1, .position = 5000, .tokens = {1, 1}, .long_context = 1},
                                 {.row = 2, .position = 9, .tokens = {1}, .prefix_keys = 4, .long_context = 1}},
                      .padded_tokens = 10};
  for (const auto& [has_long, two_positions] : {std::pair{true, false}, {false, true}, {true, true}}) {
    const RopeAngles op{.frequencies = device().array(frequencies[0]),
                        .batch = device().prepared(step),
                        .out = device().matrix(DType::fp32, step.padded_tokens, 2 * half),
                        .magnitude = magnitude,
                        .long_frequencies = has_long ? device().array(frequencies[1]) : nullptr,
                        .two_positions = two_positions};
    device()->rope_angles(op);
    const HostMatrix out = device().read(op.out);
    int token = 0;
    for (const SliceSpec& slice : step.slices) {
      const int n = two_positions ? slice.prefix_keys : 0;
      for (int position = slice.position; position < slice.position + std::ssize(slice.tokens); ++position, ++token) {
        for (int i = 0; i < half; ++i) {
          const int in_two = i < half / 2 ? std::min(position, n - 1) : std::max(position - n + 1, 0);
          const double angle =
              static_cast<float>(n > 0 ? in_two : position) * frequencies[has_long ? slice.long_context : 0][i];
          ASSERT_TRUE(matches(out[token][i], {magnitude * std::cos(angle), 0x1p-21}, token, i));
          ASSERT_TRUE(matches(out[token][half + i], {magnitude * std::sin(angle), 0x1p-21}, token, half + i));
        }
      }
    }
  }
}

}  // namespace
}  // namespace tessera::conformance
