// `attention`, over caches that `rope_store` filled.
#include "ops/attention_check.h"

namespace tessera::conformance {
namespace {

std::vector<Lengths> mixed_batch() { return {{70, 1}, {0, 37}, {129, 1}, {50, 90}, {0, 1}, {63, 2}}; }

TEST_P(Ops, AttentionPrefills) {
  for (const int size : {64, 128}) {
    check_attention(device(), {{2, 1, size}, {{0, 1}}});
    check_attention(device(), {{4, 2, size}, {{0, 300}}});
    check_attention(device(), {{2, 2, size}, {{0, 63}, {0, 64}, {0, 65}, {0, 2}, {0, 128}, {0, 129}}});
  }
}

TEST_P(Ops, AttentionContinuesChunksFromMidPage) {
  for (const int size : {64, 128}) {
    for (const int page_size : {64, 128}) {
      check_attention(device(), {{4, 1, size}, {{37, 150}, {64, 64}, {127, 2}, {200, 17}}, page_size});
    }
  }
}

TEST_P(Ops, AttentionDecodesAtEveryPageBoundary) {
  for (const int size : {64, 128}) {
    for (const int page_size : {64, 128}) {
      check_decode(device(),
                   {{4, 2, size}, {{0}, {1}, {62}, {63}, {64}, {127}, {128}, {255}, {256}, {400}}, page_size});
    }
  }
}

TEST_P(Ops, AttentionSharesKeysAmongAnyGroup) {
  for (const int group : {1, 3, 4, 7, 8, 32}) {
    for (const int size : {64, 128}) {
      const int num_kv = group < 7 ? 2 : 1;
      check_attention(device(), {{group * num_kv, num_kv, size}, {{70, 1}, {0, 21}, {50, 19}}});
      check_attention(device(),
                      {.heads = {group * num_kv, num_kv, size}, .sequences = {{5}, {140}}, .single_tokens = true});
    }
  }
}

TEST_P(Ops, AttentionDecodesRotatedAndNormalizedHeads) {
  for (const Heads heads : {Heads{8, 2, 64}, {4, 1, 80}, {14, 1, 128}, {16, 1, 128}, {18, 1, 64}, {2, 1, 256}}) {
    for (const bool normalize : {false, true}) {
      check_attention(device(), {.heads = heads,
                                 .sequences = {{0}, {15}, {80}, {normalize ? 16 : 530}},
                                 .single_tokens = true,
                                 .padding = 1,
                                 .rotated = heads.size,
                                 .normalize = normalize});
    }
  }
}

TEST_P(Ops, AttentionIgnoresPadding) {
  for (const int size : {64, 128}) {
    check_attention(device(), {.heads = {3, 1, size}, .sequences = mixed_batch(), .padding = 13});
    check_decode(device(), {.heads = {4, 2, size}, .sequences = {{90}, {3}, {200}}, .padding = 5});
  }
}

TEST_P(Ops, AttentionSurvivesHugeScores) {
  check_attention(device(), {.heads = {2, 1, 64}, .sequences = mixed_batch(), .query_deviation = 100});
  check_decode(device(), {.heads = {2, 1, 128}, .sequences = {{1500}, {3}}, .query_deviation = 100});
}

TEST_P(Ops, AttentionReadsALongContext) {
  check_decode(device(), {{4, 1, 128}, {{4500}}});
  check_attention(device(), {{2, 1, 64}, {{4100, 140}}});
}

TEST_P(Ops, AttentionTakesAFewTokensAfterALongContext) {
  check_attention(device(), {{8, 1, 64}, {{1279, 2}, {1100, 19}, {70, 5}, {1030, 1}, {1024, 33}}});
  check_attention(device(), {{3, 1, 128}, {{1140, 43}}});
  check_attention(device(), {{1, 1, 64}, {{1153, 128}}});
}

TEST_P(Ops, AttentionDecodesManyShortSequences) {
  Random random(1);
  std::vector<Lengths> sequences(300);
  for (Lengths& lengths : sequences) lengths.cached = random.below(random.below(10) == 0 ? 100 : 10);
  check_decode(device(), {{4, 2, 64}, sequences});
}

TEST_P(Ops, AttentionDecodesSkewedLengths) {
  check_decode(device(), {.heads = {4, 2, 64}, .sequences = {{2}, {3000}, {0}, {65}, {700}, {9}, {1}}, .padding = 1});
}

TEST_P(Ops, AttentionSeesExactlyItsWindow) {
  for (const int window : {1, 5, 64, 130}) {
    const std::vector<Lengths> edges{{0}, {window - 1}, {window}, {window + 62}, {window + 63}, {3 * window + 70}};
    check_decode(device(), {.heads = {2, 1, 64}, .sequences = edges, .window = window});
    check_attention(device(), {.heads = {1, 1, 64}, .sequences = {{0, 270}, {window + 126, 131}}, .window = window});
  }
  check_attention(device(), {.heads = {8, 2, 128}, .sequences = {{300, 50}, {290}}, .page_size = 128, .window = 40});
  check_attention(device(), {.heads = {1, 1, 64}, .sequences = {{2110}, {1150, 128}, {1030, 3}}, .window = 700});
}

TEST_P(Ops, AttentionCapsScores) {
  for (const float cap : {1.5f, 50.f}) {
    check_attention(device(),
                    {.heads = {2, 1, 64}, .sequences = mixed_batch(), .query_deviation = cap, .soft_cap = cap});
  }
}

TEST_P(Ops, AttentionSlopesScoresAfterCappingThem) {
  check_attention(device(), {.heads = {6, 2, 64}, .sequences = mixed_batch(), .slopes = true});
  check_attention(device(), {.heads = {3, 1, 64}, .sequences = {{1100, 2}, {0, 9}}, .soft_cap = 3, .slopes = true});
}

TEST_P(Ops, AttentionDecodesWithEveryOption) {
  check_decode(device(),
               {.heads = {3, 1, 64}, .sequences = {{1300}, {9}}, .window = 700, .soft_cap = 3, .slopes = true});
}

TEST_P(Ops, AttentionLetsEveryQuerySeeAPrefix) {
  check_attention(device(), {{4, 1, 64}, {{0, 150, 140}, {0, 20, 20}, {0, 7, 1}, {30, 5, 30}, {90, 1, 40}, {0, 9}}});
}

TEST_P(Ops, AttentionTakesEveryHeadSize) {
  for (const int size : {80, 96, 112, 144, 256}) {
    check_attention(device(), {{2, 2, size}, {{70, 1}, {0, 19}, {60, 71}, {520, 1}}});
  }
}

TEST_P(Ops, AttentionSharesKeysAmongMoreHeadsThanATileHasRows) {
  for (const Heads heads : {Heads{71, 1, 64}, {58, 2, 64}, {70, 2, 64}}) {
    check_attention(device(), {.heads = heads, .sequences = {{70, 1}, {0, 11}}, .slopes = true});
  }
  check_attention(device(), {.heads = {71, 1, 64}, .sequences = {{520}}, .single_tokens = true});
}

constexpr DType code_types[] = {DType::fp8, DType::int8};

TEST_P(Ops, AttentionReadsAnEightBitCache) {
  for (const DType codes : code_types) {
    for (const int size : {64, 80, 128, 256}) {
      check_attention(device(), {.heads = {4, 2, size}, .sequences = {{70, 1}, {0, 9}, {125, 20}}, .kv_dtype = codes});
    }
    check_decode(device(), {.heads = {3, 1, 64},
                            .sequences = {{0}, {1}, {8}, {15}, {16}, {63}, {64}, {600}},
                            .page_size = 128,
                            .padding = 2,
                            .kv_dtype = codes});
    check_attention(device(), {.heads = {20, 1, 64}, .sequences = {{30, 1}, {0, 5}}, .kv_dtype = codes});
  }
}

TEST_P(Ops, AttentionKeepsItsOptionsOverAnEightBitCache) {
  for (const DType codes : code_types) {
    check_attention(device(), {.heads = {3, 1, 64},
                               .sequences = {{1200, 7}, {700, 1}, {10, 30}},
                               .kv_dtype = codes,
                               .window = 600,
                               .soft_cap = 4,
                               .slopes = true});
  }
}

// Kernels that compute in fp16 must not pass its range on to a model in another type.
TEST_P(Ops, AttentionOverAnEightBitCacheKeepsTheModelsRange) {
  const bool is_narrow = device().dtype() == DType::fp16;
  for (const DType codes : code_types) {
    for (const float deviation : {is_narrow ? 1e-2f : 1e-9f, is_narrow ? 1e3f : 1e9f}) {
      check_attention(device(), {.heads = {2, 1, 64},
                                 .sequences = {{150, 1}, {3, 6}},
                                 .query_gain = deviation,
                                 .value_deviation = deviation,
                                 .kv_dtype = codes});
    }
  }
}

TEST_P(Ops, AttentionQuantizesItsOutput) {
  for (const CopySpec& copy : every_copy(1)) {
    const auto kv_dtype = copy.keep_plain ? std::optional(DType::fp8) : std::nullopt;
    check_attention(
        device(),
        {.heads = {2, 1, 80}, .sequences = {{520}, {0, 9}, {5}}, .padding = 2, .kv_dtype = kv_dtype, .copy = copy});
    check_attention(device(), {.heads = {2, 1, 64}, .sequences = {{70}, {5}}, .single_tokens = true, .copy = copy});
  }
}

TEST_P(Ops, DeterministicAttentionGivesTheSameBitsHoweverItIsCut) {
  const int length = device().is_gpu() ? 1400 : 205;
  for (const auto kv_dtype : {std::optional<DType>(), {DType::fp8}, {DType::int8}}) {
    for (const auto& [size, window] : {std::pair{128, 0}, {64, 100}, {256, 70}}) {
      check_attention(device(),
                      {.heads = {device().is_gpu() ? 4 : 1, 1, size},
                       .sequences = {{0, length}, {170, 1}, {9, 3}},
                       .rotated = kv_dtype ? 0 : size,  // a rotated key's code is in doubt, which blunts the bounds
                       .query_deviation = 4,
                       .kv_dtype = kv_dtype,
                       .window = window,
                       .soft_cap = size == 256 ? 30.f : 0,
                       .slopes = size == 64,
                       .deterministic = true});
    }
  }
}

TEST_P(CpuOps, AttentionTakesAnyHeadAndPageSize) {
  for (const auto& [size, page_size] : {std::pair{2, 1}, {8, 16}, {20, 5}, {64, 1}, {64, 16}, {80, 100}, {256, 48}}) {
    check_attention(device(), {{3, 1, size}, mixed_batch(), page_size});
    check_attention(
        device(),
        {.heads = {4, 2, size}, .sequences = {{9, 8}}, .page_size = page_size, .rotated = size, .normalize = true});
  }
  check_attention(device(), {{2, 2, 7}, mixed_batch()});
}

TEST_P(GpuOps, LargeAttentionRunsLlamaHeads) {
  check_attention(device(), {{32, 8, 128}, {{0, 1100}, {300, 1}, {100, 200}}});
  check_attention(device(),
                  {.heads = {32, 8, 128}, .sequences = std::vector<Lengths>(20, {130}), .single_tokens = true});
  check_attention(device(), {{4, 1, 128}, {{0, 4200}}});
}

TEST_P(GpuOps, LargeAttentionGivesBlocksManyTilesOfEveryKind) {
  for (const auto kv_dtype : {std::optional<DType>(), {DType::fp8}, {DType::int8}}) {
    for (const int size : {64, 128, 256}) {
      check_attention(device(),
                      {.heads = {32, 8, size}, .sequences = {{0, 700}, {1030, 5}, {100, 90}}, .kv_dtype = kv_dtype});
    }
  }
}

// Enough keys that the blocks' shares end in the middle of sequences.
TEST_P(GpuOps, LargeDecodesAreSharedAcrossSequences) {
  for (const auto kv_dtype : {std::optional<DType>(), {DType::int8}}) {
    check_attention(device(), {.heads = {32, 32, 64},
                               .sequences = {{3000}, {40}, {1900}, {700}, {2500}, {3}},
                               .single_tokens = true,
                               .kv_dtype = kv_dtype});
  }
}

TEST_P(GpuOps, LargeDecodesMergeMoreSplitsThanOneFetchHolds) {
  check_decode(device(), {.heads = {4, 1, 128}, .sequences = {{9500}}, .kv_dtype = DType::fp8});
}

// Past 2^32 elements, where a 32-bit offset would wrap.
TEST_P(GpuOps, LargeCacheIsReachedToItsLastPage) {
  constexpr Heads heads{8, 8, 128};
  const auto skipped = static_cast<int32_t>(9'000'000'000 / kv_page_bytes(heads, 64, device().dtype()));
  check_attention(device(), {.heads = heads, .sequences = {{70, 80}}, .skipped_pages = skipped});
  check_attention(device(), {.heads = heads, .sequences = {{200}}, .single_tokens = true, .skipped_pages = skipped});
  check_attention(device(),
                  {.heads = heads, .sequences = {{70, 80}, {9}}, .skipped_pages = skipped, .kv_dtype = DType::int8});
}

}  // namespace
}  // namespace tessera::conformance
