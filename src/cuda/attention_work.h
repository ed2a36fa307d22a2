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
  int32_t split = 0;         // among the items that share these queries
  int32_t num_splits = 1;
  int32_t first_partial = 0;  // where they leave their results, if there are several
};

// A prefill is cut by queries alone. A decode has too few queries to occupy the chip, so its keys are split too.
struct AttentionCutter {
  int32_t tile_tokens = 0;     // of one warpgroup
  int32_t split_granules = 1;  // at least, in one split

  // One token, or a few on a long context: the end of a prompt that was found in the prefix cache, say.
  TESSERA_HOST_DEVICE constexpr bool is_decode(const Slice& slice) const {
    const bool few = slice.num_tokens <= 4 * tile_tokens && slice.num_tokens <= 2 * key_granule;
    return slice.num_tokens == 1 || (few && slice.position >= 1024);
  }

  TESSERA_HOST_DEVICE constexpr int32_t item_tokens(const Slice& slice) const {
    return is_decode(slice) ? tile_tokens : tile_tokens * prefill_warpgroups;
  }

  TESSERA_HOST_DEVICE constexpr int32_t num_tiles(const Slice& slice) const {
    return ceil_div(slice.num_tokens, item_tokens(slice));
  }

  TESSERA_HOST_DEVICE static constexpr int32_t num_granules(const Slice& slice) {
    return ceil_div(slice.position + slice.num_tokens, key_granule);
  }

  TESSERA_HOST_DEVICE constexpr int32_t decode_work(const Slice& slice) const {
    return is_decode(slice) ? num_tiles(slice) * num_granules(slice) : 0;
  }

  // Makes at most `num_shares` splits in all. None is under four granules: merging would cost more than it saves, and
  // a slice's own tokens must all lie in its last one.
  TESSERA_HOST_DEVICE constexpr void share(int32_t total_decode_work, int32_t num_shares) {
    const int32_t even = ceil_div(total_decode_work, num_shares);
    split_granules = even < 4 ? 4 : even;
  }

  TESSERA_HOST_DEVICE constexpr int32_t num_splits(const Slice& slice) const {
    return is_decode(slice) && num_granules(slice) > split_granules ? num_granules(slice) / split_granules : 1;
  }

  TESSERA_HOST_DEVICE constexpr int32_t num_items(const Slice& slice) const {
    return num_tiles(slice) * num_splits(slice);
  }

  // Last queries come first: they have the most keys, and short items should end the kernel.
  TESSERA_HOST_DEVICE constexpr AttentionItem item(const Slice& slice, int32_t index, int32_t first_partial) const {
    const int32_t splits = num_splits(slice), split = index % splits;
    const int32_t skipped = (num_tiles(slice) - 1 - index / splits) * item_tokens(slice);
    const int32_t num_tokens = index < splits ? slice.num_tokens - skipped : item_tokens(slice);
    const auto [begin, end] = tile::detail::even_part(num_granules(slice), split, splits);
    return {.first_token = slice.first_token + skipped,
            .num_tokens = num_tokens,
            .position = slice.position + skipped,
            .first_page = slice.first_page,
            .first_key = begin * key_granule,
            .end_key = split + 1 < splits ? end * key_granule : slice.position + skipped + num_tokens,
            .num_old_keys = slice.position,
            .num_keys = slice.position + slice.num_tokens,
            .split = split,
            .num_splits = splits,
            .first_partial = first_partial + index - split};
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
  int32_t tile_tokens = 0;
  int32_t decode_shares = 0;
  AttentionList prefills;
  AttentionList decodes;
  // For split decodes, by partial and KV head.
  float* partial_outputs = nullptr;  // [query_rows][head size], normalised
  float* partial_weights = nullptr;  // [query_rows]: log2 of the softmax's denominator
  int32_t* num_finished = nullptr;   // at the first partial; zero between launches

  constexpr int32_t max_prefills(int32_t num_tokens, int32_t num_slices) const {
    return num_tokens / (tile_tokens * prefill_warpgroups) + num_slices;
  }
  constexpr int32_t max_decodes(int32_t num_tokens, int32_t num_slices) const {
    return num_tokens / tile_tokens + num_slices + decode_shares;
  }

  static AttentionWork carve(Workspace& memory, const Workload& workload, int num_sms) {
    const Heads heads = workload.heads;
    const StepLimits limits = workload.limits;
    AttentionWork work{.num_kv_heads = heads.num_kv,
                       .tile_tokens = query_rows / (heads.num_query / heads.num_kv),
                       .decode_shares = std::max(num_sms * decode_blocks_per_sm / heads.num_kv, 1)};
    const auto take_list = [&](int32_t capacity) {
      return AttentionList{memory.take<AttentionItem>(capacity), memory.take<int32_t>(1)};
    };
    work.prefills = take_list(work.max_prefills(limits.max_tokens, limits.max_slices));
    work.decodes = take_list(work.max_decodes(limits.max_tokens, limits.max_slices));
    const int64_t num_partials = int64_t{work.decode_shares} * heads.num_kv;
    work.partial_outputs = memory.take<float>(num_partials * query_rows * heads.size);
    work.partial_weights = memory.take<float>(num_partials * query_rows);
    work.num_finished = memory.take<int32_t>(num_partials);
    return work;
  }
};

// Throws an Error that names the cause.
void check_attention_supported(const Workload& workload);

}  // namespace tessera::cuda
