// How a step's attention is cut into pieces. `prepare` lists them on the device, once for all layers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/workspace.h"
#include "ops/backend.h"
#include "tessera/tile/gemm/schedule.h"

namespace tessera::cuda {

inline constexpr int key_granule = 64;  // keys in one TMA box; a page holds a whole number of them
inline constexpr int query_rows = 64;   // of one warpgroup: tokens times the query heads of one KV head
inline constexpr int prefill_warpgroups = 2;
inline constexpr int decode_blocks_per_sm = 2;

// The cache is one matrix, a head wide. This is the row of a page's first token for a key head or, from num_kv on,
// a value head.
TESSERA_HOST_DEVICE constexpr int64_t kv_row(int32_t page, int32_t kv_index, int32_t num_kv, int32_t page_size) {
  return (int64_t{page} * 2 * num_kv + kv_index) * page_size;
}

// Some consecutive queries of one slice against a range of its keys. It is done once for each KV head.
struct alignas(16) AttentionItem {
  int32_t first_token = 0;  // in the step
  int32_t num_tokens = 0;
  int32_t position = 0;  // of the first token
  int32_t first_page = 0;
  int32_t first_key = 0;
  int32_t end_key = 0;
  int32_t num_old_keys = 0;  // written by earlier steps
  int32_t num_keys = 0;      // of the sequence, after this step
  int32_t split = 0;         // a decode's items are consecutive, and this is its index among them
  int32_t num_splits = 1;
};

// A slice of one token is a decode, whose keys may be split; any other is a prefill, whose queries are.
struct AttentionCutter {
  int32_t prefill_tokens = 0;   // in one item
  int32_t decode_granules = 0;  // at most, in one item

  TESSERA_HOST_DEVICE static constexpr int32_t num_granules(const Slice& slice) {
    return ceil_div(slice.position + slice.num_tokens, key_granule);
  }

  // Decodes are split until `num_shares` blocks have equal work, but not so finely that merging costs more.
  TESSERA_HOST_DEVICE static constexpr int32_t granules_per_item(int32_t total_granules, int32_t num_shares) {
    const int32_t even = ceil_div(total_granules, num_shares);
    return even < 4 ? 4 : even;
  }

  TESSERA_HOST_DEVICE constexpr int32_t num_items(const Slice& slice) const {
    return slice.num_tokens == 1 ? ceil_div(num_granules(slice), decode_granules)
                                 : ceil_div(slice.num_tokens, prefill_tokens);
  }

  TESSERA_HOST_DEVICE constexpr AttentionItem item(const Slice& slice, int32_t index) const {
    const int32_t count = num_items(slice), num_keys = slice.position + slice.num_tokens;
    AttentionItem item{slice.first_token, slice.num_tokens, slice.position, slice.first_page, 0,
                       num_keys,          slice.position,   num_keys};
    if (slice.num_tokens == 1) {
      const auto [begin, end] = tile::detail::even_part(num_granules(slice), index, count);
      item.first_key = begin * key_granule;
      if (index + 1 < count) item.end_key = end * key_granule;
      item.split = index;
      item.num_splits = count;
    } else {
      // Last queries first: they have the most keys, and short items should end the kernel.
      const int32_t skipped = (count - 1 - index) * prefill_tokens;
      item.first_token += skipped;
      item.position += skipped;
      item.num_tokens = index == 0 ? slice.num_tokens - skipped : prefill_tokens;
      item.end_key = item.position + item.num_tokens;
    }
    return item;
  }
};

// The task that a block takes in a round. Rounds go back and forth, so that tasks of falling size add up evenly.
TESSERA_HOST_DEVICE constexpr int32_t task_of(int32_t round, int32_t block, int32_t num_blocks) {
  return round * num_blocks + (round % 2 == 0 ? block : num_blocks - 1 - block);
}

struct AttentionList {
  AttentionItem* items = nullptr;
  int32_t* size = nullptr;
};

struct AttentionWork {
  int32_t num_kv_heads = 0;
  int32_t prefill_tokens = 0;
  int32_t decode_shares = 0;
  AttentionList prefills;
  AttentionList decodes;
  // For split decodes, by item and KV head.
  float* partial_outputs = nullptr;  // [query heads of the KV head][head size], normalised
  float* partial_weights = nullptr;  // [query heads of the KV head]: log2 of the softmax's denominator
  int32_t* num_finished = nullptr;   // at a decode's first item; zero between launches

  constexpr int32_t max_prefills(int32_t num_tokens, int32_t num_slices) const {
    return num_tokens / prefill_tokens + num_slices;
  }
  constexpr int32_t max_decodes(int32_t num_slices) const { return num_slices + decode_shares; }

  static AttentionWork carve(Workspace& memory, const Workload& workload, int num_sms) {
    const Heads heads = workload.heads;
    AttentionWork work{.num_kv_heads = heads.num_kv,
                       .prefill_tokens = query_rows / (heads.num_query / heads.num_kv) * prefill_warpgroups,
                       .decode_shares = std::max(num_sms * decode_blocks_per_sm / heads.num_kv, 1)};
    const int64_t num_prefills = work.max_prefills(workload.limits.max_tokens, workload.limits.max_slices);
    const int64_t num_decodes = work.max_decodes(workload.limits.max_slices);
    work.prefills = {memory.take<AttentionItem>(num_prefills), memory.take<int32_t>(1)};
    work.decodes = {memory.take<AttentionItem>(num_decodes), memory.take<int32_t>(1)};
    work.partial_outputs = memory.take<float>(num_decodes * heads.num_query * heads.size);
    work.partial_weights = memory.take<float>(num_decodes * heads.num_query);
    work.num_finished = memory.take<int32_t>(num_decodes * heads.num_kv);
    return work;
  }
};

}  // namespace tessera::cuda
