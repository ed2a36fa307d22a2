// The Hopper back end's plans and index maths, which need no GPU. tests/ops checks its results.
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "cuda/attention_work.h"

namespace tessera::cuda {
namespace {

// Counts, for each of the slice's queries, the keys that its items let it see.
std::vector<int> keys_seen(const AttentionCutter& cutter, const Slice& slice) {
  std::vector<int> seen(slice.num_tokens);
  for (int index = 0; index < cutter.num_items(slice); ++index) {
    const AttentionItem item = cutter.item(slice, index, 0);
    EXPECT_EQ(item.first_key % key_granule, 0);
    EXPECT_LE(item.first_key, item.position) << "the softmax needs a visible key in the first block";
    EXPECT_LE(item.num_tokens, cutter.item_tokens(slice));
    for (int token = 0; token < item.num_tokens; ++token) {
      seen.at(item.first_token + token) += std::min(item.end_key, item.position + token + 1) - item.first_key;
    }
  }
  return seen;
}

TEST(AttentionWork, ItemsCoverEveryQueryAndKeyOnceAndFitTheirLists) {
  std::mt19937 random(2);
  const auto below = [&](int limit) { return static_cast<int32_t>(random() % limit); };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Slice> slices(1 + below(2 << below(6)));
    const int num_kv = 1 + below(40), group = 1 + below(2 << below(6)), num_slices = static_cast<int>(slices.size());
    Workspace measure;
    const auto work = AttentionWork::carve(measure, {.heads = {num_kv * group, num_kv, 64}}, 132);
    AttentionCutter cutter{work.tile_tokens};
    int num_tokens = 0, decode_work = 0, num_prefills = 0, num_decodes = 0, num_partials = 0;
    for (Slice& slice : slices) {
      slice = {.num_tokens = below(2) == 0 ? 1 + below(300) : 1, .position = below(2 << below(17))};
      num_tokens += slice.num_tokens;
      decode_work += cutter.decode_work(slice);
    }
    cutter.share(decode_work, work.decode_shares);
    for (const Slice& slice : slices) {
      (cutter.is_decode(slice) ? num_decodes : num_prefills) += cutter.num_items(slice);
      if (cutter.num_splits(slice) > 1) num_partials += cutter.num_items(slice);
      const std::vector<int> seen = keys_seen(cutter, slice);
      for (int token = 0; token < slice.num_tokens; ++token) ASSERT_EQ(seen[token], slice.position + token + 1);
    }
    ASSERT_LE(num_prefills, work.max_prefills(num_tokens, num_slices));
    ASSERT_LE(num_decodes, work.max_decodes(num_tokens, num_slices));
    ASSERT_LE(num_partials, work.decode_shares);
  }
}

TEST(AttentionWork, BlocksTakeEveryTaskOnce) {
  for (int num_tasks = 0; num_tasks < 60; ++num_tasks) {
    std::vector<int> taken(num_tasks);
    for (int block = 0; block < 7; ++block) {
      for (int round = 0; task_of(round, block, 7) < num_tasks; ++round) ++taken[task_of(round, block, 7)];
    }
    ASSERT_EQ(taken, std::vector<int>(num_tasks, 1));
  }
}

}  // namespace
}  // namespace tessera::cuda
