// How a step's attention is cut into pieces. `prepare` lists them on the device, once for all layers of each window.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/workspace.h"
#include "cuda/attention_pages.h"
#include "ops/backend.h"

namespace tessera::cuda {

inline constexpr int query_rows = 64;       // of a warpgroup's tile
inline constexpr int warp_query_rows = 16;  // of a decode's tile
inline constexpr int max_block_keys = 128;  // that one step of a kernel's softmax takes
inline constexpr int prefill_warpgroups = 2;
inline constexpr int max_attention_blocks = 1024;  // of a prefill, or of one part of the heads in a decode

// The kernels are compiled for these three. Other heads run as the next larger.
constexpr int padded_head_size(int size) { return size <= 64 ? 64 : size <= 128 ? 128 : 256; }

constexpr int decode_blocks_per_sm(int head_size) { return head_size <= 128 ? 2 : 1; }

// A tile's rows are [tokens][heads]: query heads of one KV head, so that a key is read once for them all. A group of
// heads too large for a tile is cut into parts.
struct QueryTiling {
  int32_t group = 1;  // query heads for each KV head
  int32_t parts_in_group = 1;
  int32_t num_parts = 1;  // over all KV heads
  int32_t heads = 1;      // in each part but a group's last, which may have fewer
  int32_t tokens = 1;

  static constexpr QueryTiling of(Heads all, int32_t num_rows, int32_t max_heads) {
    const int32_t group = all.num_query / all.num_kv, parts = ceil_div(group, max_heads);
    const int32_t heads = ceil_div(group, parts);
    return {group, parts, parts * all.num_kv, heads, num_rows / heads};
  }
};

// Some consecutive queries of one slice against a range of its keys. It is done once for each part of the heads.
struct alignas(16) AttentionItem {
  int32_t first_token = 0;  // in the step
  int32_t num_tokens = 0;
  int32_t position = 0;  // of the first token
  int32_t first_page = 0;
  int32_t first_key = 0;  // begins a granule
  int32_t end_key = 0;
  int32_t num_old_keys = 0;  // written by earlier steps
  int32_t num_keys = 0;      // of the sequence, after this step
  int32_t prefix_keys = 0;
  int32_t next = -1;  // the item that the same block takes afterwards
  int32_t part = 0;   // of the heads, once a prefill is dealt
  int32_t split = 0;  // among the items that share these queries
  int32_t num_splits = 1;
  int32_t first_partial = 0;  // where they leave their results, if there are several
};

// A prefill is cut by queries alone. Decodes have too few queries to occupy the chip, so their tiles are laid end to
// end, each as long as its granules and one more for its fixed cost, and that line is cut into equal shares.
struct AttentionCutter {
  // Merging a shorter split would cost more than it saves. It also makes every query see a key in each split.
  static constexpr int32_t min_split_granules = 4;

  int32_t prefill_tokens = 0;  // of an item
  int32_t decode_tokens = 0;
  int32_t window = 0;
  // Everything is then a prefill, whose blocks of keys begin at fixed positions: a query always meets the same sums.
  bool deterministic = false;
  int32_t share_length = 1;

  // One token, or a few on a long context: the end of a prompt that was found in the prefix cache, say.
  TESSERA_HOST_DEVICE constexpr bool is_decode(const Slice& slice) const {
    const bool few = slice.num_tokens <= 2 * prefill_tokens && slice.num_tokens <= 2 * key_granule;
    return !deterministic && (slice.num_tokens == 1 || (few && slice.position >= 1024));
  }

  TESSERA_HOST_DEVICE constexpr int32_t item_tokens(const Slice& slice) const {
    return is_decode(slice) ? decode_tokens : prefill_tokens;
  }

  TESSERA_HOST_DEVICE constexpr int32_t num_tiles(const Slice& slice) const {
    return ceil_div(slice.num_tokens, item_tokens(slice));
  }

  // Of the line.
  TESSERA_HOST_DEVICE constexpr int32_t length(const Slice& slice) const {
    return is_decode(slice) ? num_tiles(slice) * (num_granules(slice) + 1) : 0;
  }

  TESSERA_HOST_DEVICE constexpr void share(int32_t total_length, int32_t num_shares) {
    share_length = total_length > num_shares ? ceil_div(total_length, num_shares) : 1;
  }

  // A tile against all its keys. Last queries come first: they have the most keys, and short items should end a kernel.
  TESSERA_HOST_DEVICE constexpr AttentionItem whole(const Slice& slice, int32_t tile) const {
    const int32_t skipped = (num_tiles(slice) - 1 - tile) * item_tokens(slice), position = slice.position + skipped;
    const int32_t num_tokens = tile == 0 ? slice.num_tokens - skipped : item_tokens(slice);
    return {.first_token = slice.first_token + skipped,
            .num_tokens = num_tokens,
            .position = position,
            .first_page = slice.first_page,
            .first_key = first_granule(position) * key_granule,
            .end_key = position + num_tokens > slice.prefix_keys ? position + num_tokens : slice.prefix_keys,
            .num_old_keys = slice.position,
            .num_keys = slice.position + slice.num_tokens,
            .prefix_keys = slice.prefix_keys};
  }

  // Calls visit(item, share) for each split of a decode's tile, in order. The slice begins at `offset` on the line.
  template <class Visit>
  TESSERA_HOST_DEVICE constexpr void split(const Slice& slice, int32_t tile, int32_t offset, Visit visit) const {
    const int32_t count = num_granules(slice), start = offset + tile * (count + 1);
    const int32_t step = share_length > min_split_granules ? share_length : min_split_granules;
    // Long shares are cut where they end, unless that is near an end of the tile. Short ones would come out uneven.
    const bool even = step < 4 * min_split_granules;
    const int32_t first_cut = round_up(start + step / 4, step) - start, room = count - step / 4 - first_cut;
    const int32_t num_splits = even ? (count > step ? count / step : 1) : (room < 0 ? 1 : room / step + 2);
    const AttentionItem all = whole(slice, tile);
    for (int32_t index = 0, begin = 0; index < num_splits; ++index) {
      const bool last = index + 1 == num_splits;
      const int32_t end = last ? count : even ? count * (index + 1) / num_splits : first_cut + index * step;
      AttentionItem item = all;
      if (index > 0) item.first_key = (first_granule(slice.position) + begin) * key_granule;
      if (!last) item.end_key = (first_granule(slice.position) + end) * key_granule;
      item.split = index;
      item.num_splits = num_splits;
      visit(item, (start + (begin + end) / 2) / share_length);
      begin = end;
    }
  }

 private:
  TESSERA_HOST_DEVICE constexpr int32_t first_granule(int32_t position) const {
    const int32_t first_key = window > 0 && position >= window ? position + 1 - window : 0;
    return (deterministic ? first_key / max_block_keys * max_block_keys : first_key) / key_granule;
  }

  TESSERA_HOST_DEVICE constexpr int32_t num_granules(const Slice& slice) const {
    return ceil_div(slice.position + slice.num_tokens, key_granule) - first_granule(slice.position);
  }
};

// Prefill tasks are dealt in rounds of one for each block. Within a round, the longest task goes to the block that has
// had the least work. Keeping the rounds in the list's order keeps the keys that they read in L2.
struct PrefillRound {
  int32_t lengths[max_attention_blocks];  // of the round's tasks; 0 past the last task
  int32_t spare[max_attention_blocks];    // of each block: minus the lengths of its tasks so far
  int32_t longest_first[max_attention_blocks];

  // Two granules stand for a task's fixed cost.
  TESSERA_HOST_DEVICE static constexpr int32_t length_of(const AttentionItem& item) {
    return ceil_div(item.end_key - item.first_key, key_granule) + 2;
  }

  // Every task is ranked before any block asks for its own.
  TESSERA_HOST_DEVICE constexpr void rank_task(int32_t task, int32_t num_blocks) {
    longest_first[rank(lengths, task, num_blocks)] = task;
  }
  TESSERA_HOST_DEVICE constexpr int32_t task_of(int32_t block, int32_t num_blocks) const {
    return longest_first[rank(spare, block, num_blocks)];
  }

 private:
  TESSERA_HOST_DEVICE static constexpr int32_t rank(const int32_t* values, int32_t index, int32_t count) {
    int32_t ahead = 0;
    for (int32_t i = 0; i < count; ++i) ahead += values[i] + (i < index ? 1 : 0) > values[index] ? 1 : 0;
    return ahead;
  }
};

// The items of the layers that have one window.
struct AttentionLists {
  int32_t window = 0;
  AttentionItem* prefill_items = nullptr;  // before they are dealt
  // These two begin with the first item of each block or share, which has no tokens if there is none.
  AttentionItem* prefills = nullptr;
  AttentionItem* decodes = nullptr;
};

struct AttentionWork {
  QueryTiling prefill;
  QueryTiling decode;
  int32_t prefill_blocks = 0;
  int32_t decode_shares = 0;  // each has a block for every part of the heads
  bool deterministic = false;
  int32_t num_lists = 0;
  AttentionLists lists[2];
  // For split decodes, by partial and part of the heads.
  float* partial_outputs = nullptr;  // [rows of a tile][head size], normalised
  float* partial_weights = nullptr;  // [rows of a tile]: log2 of the softmax's denominator
  int32_t* num_finished = nullptr;   // at the first partial; zero between launches

  const AttentionLists& lists_of(int32_t window) const;

  TESSERA_HOST_DEVICE constexpr AttentionCutter cutter(int32_t window) const {
    return {prefill.tokens * prefill_warpgroups, decode.tokens, window, deterministic};
  }

  constexpr int32_t max_prefills(int32_t num_tokens, int32_t num_slices) const {
    return num_tokens / (prefill.tokens * prefill_warpgroups) + num_slices;
  }
  constexpr int32_t max_decodes(int32_t num_tokens, int32_t num_slices) const {
    return num_tokens / decode.tokens + num_slices + decode_shares;
  }
  TESSERA_HOST_DEVICE constexpr int32_t max_partials() const { return 2 * decode_shares; }

  static AttentionWork carve(Workspace& memory, const Workload& workload, int num_sms) {
    const Heads heads = workload.heads;
    const StepLimits limits = workload.limits;
    // A prefill's tile of one token could be half empty.
    const bool large_group = heads.num_query / heads.num_kv > query_rows / 2;
    AttentionWork work{.prefill = QueryTiling::of(heads, query_rows, large_group ? query_rows / 4 : query_rows),
                       .decode = QueryTiling::of(heads, warp_query_rows, warp_query_rows),
                       .prefill_blocks = std::min(num_sms, max_attention_blocks),
                       .deterministic = workload.deterministic,
                       .num_lists = workload.windows[0] == workload.windows[1] ? 1 : 2};
    work.decode_shares =
        std::clamp(num_sms * decode_blocks_per_sm(heads.size) / work.decode.num_parts, 1, max_attention_blocks);
    const int64_t max_prefills = work.max_prefills(limits.max_tokens, limits.max_slices);
    const int64_t max_decodes = work.max_decodes(limits.max_tokens, limits.max_slices);
    for (int i = 0; i < work.num_lists; ++i) {
      work.lists[i] = {
          .window = workload.windows.at(i),
          .prefill_items = memory.take<AttentionItem>(max_prefills),
          .prefills = memory.take<AttentionItem>(work.prefill_blocks + max_prefills * work.prefill.num_parts),
          .decodes = memory.take<AttentionItem>(work.decode_shares + max_decodes)};
    }
    const int64_t num_partials = int64_t{work.max_partials()} * work.decode.num_parts;
    const int64_t num_rows = num_partials * work.decode.tokens * work.decode.heads;
    work.partial_outputs = memory.take<float>(num_rows * padded_head_size(heads.size));
    work.partial_weights = memory.take<float>(num_rows);
    work.num_finished = memory.take<int32_t>(num_partials);
    return work;
  }
};

// Throws an Error that names the cause.
void check_attention_supported(const Workload& workload);

}  // namespace tessera::cuda
