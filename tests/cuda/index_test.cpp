// The Hopper back end's plans and index maths, which need no GPU. tests/ops checks its results.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/attention_work.h"

namespace tessera::cuda {
namespace {

// The slice's items, as `prepare` lists them. `shares` gets the granules that each share of the decodes is given.
std::vector<AttentionItem> items_of(const AttentionCutter& cutter, const Slice& slice, int offset,
                                    std::vector<int>& shares) {
  std::vector<AttentionItem> items;
  for (int tile = 0; tile < cutter.num_tiles(slice); ++tile) {
    if (!cutter.is_decode(slice)) {
      items.push_back(cutter.whole(slice, tile));
      continue;
    }
    cutter.split(slice, tile, offset, [&](const AttentionItem& item, int share) {
      shares.at(share) += ceil_div(item.end_key - item.first_key, key_granule);
      items.push_back(item);
    });
  }
  return items;
}

void check_coverage(const Slice& slice, int window, const std::vector<AttentionItem>& items) {
  const auto first_seen = [&](int position) { return window > 0 ? std::max(position + 1 - window, 0) : 0; };
  const auto end_seen = [&](int position) { return std::max(position + 1, slice.prefix_keys); };
  std::vector<int> seen(slice.num_tokens);
  for (const AttentionItem& item : items) {
    ASSERT_EQ(item.first_key % key_granule, 0);
    ASSERT_GT(item.first_key + key_granule, first_seen(slice.position)) << "its page may have been freed";
    for (int token = 0; token < item.num_tokens; ++token) {
      const int position = item.position + token;
      const int count = std::min(item.end_key, end_seen(position)) - std::max(item.first_key, first_seen(position));
      ASSERT_GT(count, 0);
      seen.at(item.first_token + token) += count;
    }
  }
  for (int token = 0; token < slice.num_tokens; ++token) {
    ASSERT_EQ(seen[token], end_seen(slice.position + token) - first_seen(slice.position + token));
  }
}

AttentionWork work_for(const Workload& workload) {
  Workspace measure;
  return AttentionWork::carve(measure, workload, 132);
}

TEST(AttentionWork, ItemsCoverEveryQueryAndKeyOnceAndFitTheirLists) {
  std::mt19937 random(2);
  const auto below = [&](int limit) { return static_cast<int32_t>(random() % limit); };
  for (int trial = 0; trial < 1000; ++trial) {
    std::vector<Slice> slices(1 + below(2 << below(6)));
    const int num_kv = 1 + below(40), group = 1 + below(2 << below(7)), num_slices = static_cast<int>(slices.size());
    const AttentionWork work =
        work_for({.heads = {num_kv * group, num_kv, 64}, .kv_dtype = below(2) == 0 ? DType::bf16 : DType::fp8});
    AttentionCutter cutter = work.cutter(below(2) == 0 ? 0 : 1 + below(2 << below(14)));
    int num_tokens = 0, length = 0, num_prefills = 0, num_decodes = 0, num_partials = 0, offset = 0;
    for (Slice& slice : slices) {
      slice = {.num_tokens = below(2) == 0 ? 1 + below(300) : 1, .position = below(2 << below(17))};
      if (slice.position == 0) slice.prefix_keys = below(slice.num_tokens + 1);
      num_tokens += slice.num_tokens;
      length += cutter.length(slice);
    }
    cutter.share(length, work.decode_shares);
    std::vector<int> shares(work.decode_shares);
    for (const Slice& slice : slices) {
      const std::vector<AttentionItem> items = items_of(cutter, slice, offset, shares);
      offset += cutter.length(slice);
      (cutter.is_decode(slice) ? num_decodes : num_prefills) += static_cast<int>(items.size());
      for (const AttentionItem& item : items) num_partials += item.num_splits > 1 ? 1 : 0;
      ASSERT_NO_FATAL_FAILURE(check_coverage(slice, cutter.window, items));
    }
    ASSERT_LE(num_prefills, work.max_prefills(num_tokens, num_slices));
    ASSERT_LE(num_decodes, work.max_decodes(num_tokens, num_slices));
    ASSERT_LE(num_partials, work.max_partials());
  }
}

TEST(AttentionWork, LongDecodesKeepEveryBlockBusyAtAnyBatchSize) {
  const AttentionWork work = work_for({.heads = {32, 8, 128}});
  for (const int window : {0, 40'000}) {
    for (int num_slices = 1; num_slices < 70; ++num_slices) {
      const Slice slice{.num_tokens = 1, .position = 100'000};
      AttentionCutter cutter = work.cutter(window);
      cutter.share(num_slices * cutter.length(slice), work.decode_shares);
      std::vector<int> shares(work.decode_shares);
      for (int i = 0; i < num_slices; ++i) items_of(cutter, slice, i * cutter.length(slice), shares);
      const double even = num_slices * (window > 0 ? window : slice.position) / 64.0 / work.decode_shares;
      ASSERT_LT(std::ranges::max(shares), 1.55 * even) << num_slices;
      ASSERT_GT(std::ranges::min(shares), 0) << num_slices;
    }
  }
}

TEST(QueryTiling, FitsAnyGroupWithNoEmptyPart) {
  for (int group = 1; group <= 256; ++group) {
    const AttentionWork work = work_for({.heads = {2 * group, 2, 64}, .kv_dtype = DType::int8});
    for (const auto& [tiling, num_rows] : {std::pair{work.prefill, query_rows}, {work.decode, warp_query_rows}}) {
      ASSERT_EQ(ceil_div(group, tiling.heads), tiling.parts_in_group);
      ASSERT_LE(tiling.tokens * tiling.heads, num_rows);
      ASSERT_GT(tiling.tokens * tiling.heads, num_rows / 2);
    }
  }
}

TEST(StripLayout, FillsEachPageExactly) {
  constexpr Heads heads{6, 3, 80};
  constexpr int page_size = 128;
  for (const DType dtype : {DType::fp8, DType::int8}) {
    const auto layout = StripLayout::of(heads, page_size, dtype);
    const int64_t page_bytes = kv_page_bytes(heads, page_size, dtype);
    std::vector<int> uses(page_bytes);
    for (int index = 0; index < 2 * heads.num_kv * page_size; ++index) {
      const int token = index % page_size, head = index / page_size;
      const int64_t strip = layout.strip(1, head / 2, token, head % 2 == 1) - page_bytes;
      for (int column = 0; column < heads.size; ++column) ++uses.at(strip + StripLayout::code(token, column));
      for (int byte = 0; dtype == DType::int8 && byte < 4; ++byte) ++uses.at(strip + layout.scale(token) + byte);
    }
    EXPECT_EQ(std::ranges::count(uses, 1), page_bytes);
  }
}

// Several prompts make lengths that rise and fall, with which any fixed order of blocks can fall into step.
TEST(PrefillRound, DealsEveryTaskOnceAndEvenly) {
  constexpr int num_blocks = 132, num_parts = 8;
  for (const int num_tiles : {16, 32, 33, 64}) {
    const int num_tasks = 8 * num_tiles * num_parts;
    std::vector<int> taken(round_up(num_tasks, num_blocks)), loads(num_blocks);
    PrefillRound round{};
    for (int first = 0; first < num_tasks; first += num_blocks) {
      for (int i = 0; i < num_blocks; ++i) {
        const AttentionItem item{.end_key = (num_tiles - (first + i) / num_parts % num_tiles) * key_granule};
        round.lengths[i] = first + i < num_tasks ? PrefillRound::length_of(item) : 0;
        round.spare[i] = -loads[i];
      }
      for (int task = 0; task < num_blocks; ++task) round.rank_task(task, num_blocks);
      for (int block = 0; block < num_blocks; ++block) {
        const int task = round.task_of(block, num_blocks);
        ++taken[first + task];
        loads[block] += round.lengths[task];
      }
    }
    EXPECT_EQ(taken, std::vector<int>(taken.size(), 1));
    EXPECT_LT(std::ranges::max(loads), 1.06 * std::reduce(loads.begin(), loads.end()) / num_blocks) << num_tiles;
  }
}

}  // namespace
}  // namespace tessera::cuda
