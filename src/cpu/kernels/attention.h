// `attention`, with a running softmax over the blocks of each segment of keys, and the segments merged in order. Both
// start at multiples of their size in the sequence, wherever its pages and chunks do, so a query meets the same sums in
// prefill and in decode, on one thread or on several.
#pragma once

#include "cpu/kernels/pages.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/segments.h"

namespace tessera::cpu {
namespace {

// Some of the queries of a slice that share a KV head. Query q is head q % group of the slice's token q / group.
template <class T>
class AttentionTile {
 public:
  AttentionTile(const Attention& op, const Slice& slice, int kv_head, int first_query, int num_queries,
                ThreadScratch& scratch)
      : op_(op),
        slice_(slice),
        kv_head_(kv_head),
        first_query_(first_query),
        num_queries_(num_queries),
        scratch_(scratch) {
    for (int row = 0; row < num_queries_; ++row) {
      const int position = position_of(row);
      visible_[row] = {op_.window != 0 ? std::max(position + 1 - op_.window, 0) : 0,
                       std::max(position + 1, slice_.prefix_keys)};
    }
  }

  void run() {
    Merger mergers[block_rows];
    for (int row = 0; row < num_queries_; ++row) mergers[row].start(head_in(op_.out, row), size_);
    run_segments(segments(), [&](int row, int, Weighing weighing) { mergers[row].add(weighing, sums(row)); });
    for (int row = 0; row < num_queries_; ++row) mergers[row].finish();
  }

  // One of several tasks that share the tile's segments. `merge` follows them all.
  void run_part(int part, int num_parts, const Partials& partials) {
    const Range all = segments();
    const auto cut = [&](int index) { return all.begin + index * (all.end - all.begin) / num_parts; };
    run_segments({cut(part), cut(part + 1)}, [&](int row, int segment, Weighing weighing) {
      partials.write(token_of(row), head_of(row), segment, weighing, sums(row));
    });
  }

  void merge(const Partials& partials) const {
    for (int row = 0; row < num_queries_; ++row) {
      Merger merger;
      merger.start(head_in(op_.out, row), size_);
      for (int segment = visible_[row].begin / segment_keys; segment * segment_keys < visible_[row].end; ++segment) {
        partials.add_to(merger, token_of(row), head_of(row), segment);
      }
      merger.finish();
    }
  }

 private:
  struct Range {
    int begin = 0;
    int end = 0;
  };

  // Keys that lie in one page, and where the same keys of the next block do: the hardware cannot guess that.
  struct Run {
    int first = 0;  // in the block
    int count = 0;
    HeadPage<T> here;
    int64_t ahead = 0;
  };

  static_assert(max_head_size + block_keys <= left_stride, "a row of `left` holds a query, then its scores");
  float* query(int row) const { return scratch_.left + row * left_stride; }
  float* scores(int row) const { return query(row) + padded_size_; }
  float* sums(int row) const { return scratch_.sums + row * padded_size_; }

  int position_of(int row) const { return slice_.position + (first_query_ + row) / group_; }
  int token_of(int row) const { return slice_.first_token + (first_query_ + row) / group_; }
  int head_of(int row) const { return kv_head_ * group_ + (first_query_ + row) % group_; }

  float* head_in(const Matrix& matrix, int row) const { return row_of(matrix, token_of(row)) + head_of(row) * size_; }

  // The page that holds a position, advanced to it.
  HeadPage<T> stored_at(int position) const {
    const int32_t page =
        op_.batch.pages[op_.batch.page_index(slice_.first_page, position / page_size_, op_.cache.group)];
    return head_page<T>(op_.cache, op_.heads, page_size_, page, kv_head_, position % page_size_);
  }

  Range seen_keys() const { return {visible_[0].begin, visible_[num_queries_ - 1].end}; }
  Range segments() const { return {seen_keys().begin / segment_keys, ceil_div(seen_keys().end, segment_keys)}; }

  Range rows_that_see(Range keys) const {
    Range rows{0, num_queries_};
    while (visible_[rows.begin].end <= keys.begin) ++rows.begin;
    while (visible_[rows.end - 1].begin >= keys.end) --rows.end;
    return rows;
  }

  // Calls `keep(row, segment, weighing)` for each row that sees something of a segment, while sums(row) are its own.
  template <class Keep>
  void run_segments(Range range, const Keep& keep) {
    for (int row = 0; row < num_queries_; ++row) widen(head_in(op_.qkv, row), query(row), size_);
    for (int segment = range.begin; segment < range.end; ++segment) {
      const Range rows = run_segment(segment);
      for (int row = rows.begin; row < rows.end; ++row) keep(row, segment, {highest_[row], sum_of(load(totals_[row]))});
    }
  }

  Range run_segment(int segment) {
    const Range all{std::max(seen_keys().begin, segment * segment_keys),
                    std::min(seen_keys().end, (segment + 1) * segment_keys)};
    const Range rows = rows_that_see(all);
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int i = 0; i < padded_size_; i += lanes) store(sums(row) + i, Floats{});
      highest_[row] = -infinity;
      store(totals_[row], Floats{});
    }
    for (int block = all.begin - all.begin % block_keys; block < all.end; block += block_keys) {
      const Range keys{std::max(all.begin, block), std::min(all.end, block + block_keys)};
      attend(rows_that_see(keys), block, keys);
    }
    return rows;
  }

  // Of the block's keys, only `keys` are known to be there.
  void attend(Range rows, int block, Range keys) {
    num_runs_ = 0;
    for (int position = keys.begin; position < keys.end;) {
      Run& run = runs_[num_runs_++];
      run = {position - block, std::min(page_size_ - position % page_size_, keys.end - position), stored_at(position)};
      if (position + block_keys < seen_keys().end) {
        run.ahead = stored_at(position + block_keys).keys - run.here.keys;
      }
      if constexpr (is_quantized) read_scales(run);
      position += run.count;
    }
    score(rows, keys.end - block);
    for (int row = rows.begin; row < rows.end; ++row) weigh(row, block);
    mix(rows, {keys.begin - block, keys.end - block});
  }

  void read_scales(const Run& run) {
    for (int i = 0; i < run.count; ++i) {
      float pair[] = {op_.cache.key_scale, op_.cache.value_scale};
      if constexpr (std::is_same_v<T, int8_t>) {
        const std::byte* stored = run.here.scales + i * sizeof pair;
        __builtin_prefetch(stored + run.ahead);
        std::memcpy(pair, stored, sizeof pair);
      }
      key_scales_[run.first + i] = pair[0];
      value_scales_[run.first + i] = pair[1];
    }
  }

  // Other keys that share a panel with a run may be anything, since their scores are masked.
  void score(Range rows, int num_keys) const {
    for (int i = 0; i < num_runs_; ++i) {
      const Run& run = runs_[i];
      if (!in_place_) {
        fill_panels(run.here.keys, run.ahead, page_size_, size_, run.first, run.count, scratch_.right, size_);
        continue;
      }
      const int lead = run.first % panel_width;
      multiply_panels<in_place_rows, T>({.left = query(rows.begin),
                                         .num_rows = rows.end - rows.begin,
                                         .depth = size_,
                                         .right = run.here.keys - lead,
                                         .num_panels = ceil_div(lead + run.count, panel_width),
                                         .panel_stride = panel_width,
                                         .sums = scores(rows.begin) + run.first - lead,
                                         .sums_stride = left_stride,
                                         .right_stride = page_size_,
                                         .ahead = run.ahead});
    }
    if (in_place_) return;
    multiply<float>({.left = query(rows.begin),
                     .num_rows = rows.end - rows.begin,
                     .depth = size_,
                     .right = scratch_.right,
                     .num_panels = ceil_div(num_keys, panel_width),
                     .panel_stride = size_ * panel_width,
                     .sums = scores(rows.begin),
                     .sums_stride = left_stride});
  }

  // Values outside `keys` are never read.
  void mix(Range rows, Range keys) const {
    for (int i = 0; i < num_runs_; ++i) {
      const Run& run = runs_[i];
      if (!in_place_) {
        fill_panels(run.here.values, run.ahead, size_, run.count, 0, size_, scratch_.right + run.first * panel_width,
                    block_keys);
        continue;
      }
      multiply_panels<in_place_rows, T>({.left = scores(rows.begin) + run.first,
                                         .num_rows = rows.end - rows.begin,
                                         .depth = run.count,
                                         .right = run.here.values,
                                         .num_panels = size_ / panel_width,
                                         .panel_stride = panel_width,
                                         .sums = sums(rows.begin),
                                         .sums_stride = padded_size_,
                                         .earlier = Earlier::continued,
                                         .right_stride = size_,
                                         .ahead = run.ahead});
    }
    if (in_place_) return;
    multiply<float>({.left = scores(rows.begin) + keys.begin,
                     .num_rows = rows.end - rows.begin,
                     .depth = keys.end - keys.begin,
                     .right = scratch_.right + keys.begin * panel_width,
                     .num_panels = padded_size_ / panel_width,
                     .panel_stride = block_keys * panel_width,
                     .sums = sums(rows.begin),
                     .sums_stride = padded_size_,
                     .earlier = Earlier::continued});
  }

  // Widens `num_rows` rows into `count` columns of panels that are `depth` rows deep, reading memory in order.
  static void fill_panels(const T* from, int64_t ahead, int64_t stride, int num_rows, unsigned first_column,
                          unsigned count, float* panels, int64_t depth) {
    const unsigned skipped = first_column % panel_width;
    const unsigned lead = std::min(count, (panel_width - skipped) % panel_width);  // up to a panel's edge
    panels += (first_column - skipped) * depth;
    for (int row = 0; row < num_rows; ++row, from += stride, panels += panel_width) {
      float* to = panels;
      if (skipped > 0) {
        widen(from, to + skipped, lead);
        to += depth * panel_width;
      }
      unsigned i = lead;
      for (; i + panel_width <= count; i += panel_width, to += depth * panel_width) {
        prefetch_panel_row(from + i + ahead);
        store(to, load(from + i));
        store(to + lanes, load(from + i + lanes));
      }
      if (i < count) widen(from + i, to, count - i);
    }
  }

  void finish_scores(int row, int block) const {
    for (int key = 0; key < block_keys; key += lanes) {
      Floats score = load(scores(row) + key) * op_.scale;
      if (is_quantized) score *= load(key_scales_ + key);
      if (op_.soft_cap != 0) score = soft_capped(score, op_.soft_cap);
      if (op_.slopes != nullptr) {
        score += op_.slopes[head_of(row)] * to_floats(lane_numbers() + (block + key - position_of(row)));
      }
      store(scores(row) + key, score);
    }
  }

  // Turns a row's scores into weights relative to its highest score so far, and rescales what it has summed.
  void weigh(int row, int block) {
    constexpr int num_vectors = block_keys / lanes;
    float* row_scores = scores(row);
    Floats scaled[num_vectors];
    Floats highest = splat(highest_[row]);
    const Range visible{visible_[row].begin - block, visible_[row].end - block};
    const bool is_plain = !is_quantized && op_.soft_cap == 0 && op_.slopes == nullptr;
    if (!is_plain) finish_scores(row, block);
    const float scale = is_plain ? op_.scale : 1;
#pragma GCC unroll 4
    for (int i = 0; i < num_vectors; ++i) {
      scaled[i] = load(row_scores + i * lanes) * scale;
      if (visible.end < block_keys) scaled[i] = first_lanes(visible.end - i * lanes) ? scaled[i] : splat(-infinity);
      if (visible.begin > 0) scaled[i] = first_lanes(visible.begin - i * lanes) ? splat(-infinity) : scaled[i];
      highest = larger(highest, scaled[i]);
    }
    Floats total = load(totals_[row]);
    if (lane_bits(highest > highest_[row]) != 0) {
      const float before = std::exchange(highest_[row], largest_of(highest));
      const Floats correction = exponential(splat(before - highest_[row]));
      total *= correction;
      float* row_sums = sums(row);
      for (int i = 0; i < size_; i += lanes) store(row_sums + i, load(row_sums + i) * correction);
    }
    highest = splat(highest_[row]);
#pragma GCC unroll 4
    for (int i = 0; i < num_vectors; ++i) {
      const Floats weights = exponential(scaled[i] - highest);
      total += weights;
      store(row_scores + i * lanes, is_quantized ? weights * load(value_scales_ + i * lanes) : weights);
    }
    store(totals_[row], total);
  }

  static constexpr bool is_quantized = sizeof(T) == 1;
  static constexpr int in_place_rows = 4;

  const Attention& op_;
  const Slice slice_;
  const int kv_head_;
  const int first_query_;
  const int num_queries_;
  ThreadScratch& scratch_;
  const int size_ = op_.heads.size;
  const int padded_size_ = round_up(size_, panel_width);
  const int group_ = op_.heads.num_query / op_.heads.num_kv;
  const int page_size_ = op_.batch.page_size;
  // Many queries share the cost of widening a block into panels. A few read the pages themselves, with the same sums.
  const bool in_place_ = num_queries_ <= 3 * in_place_rows && page_size_ % panel_width == 0 && size_ == padded_size_;
  Range visible_[block_rows];
  Run runs_[block_keys];
  int num_runs_ = 0;
  float key_scales_[block_keys] = {};
  float value_scales_[block_keys] = {};
  float highest_[block_rows];
  alignas(64) float totals_[block_rows][lanes];
};

inline void attention(const Context& context, const Attention& op) {
  const Batch& batch = op.batch;
  const int group = op.heads.num_query / op.heads.num_kv;
  // Tall tiles unpack each key for more queries, but a small step needs enough of them for every thread.
  const int64_t share = int64_t{batch.num_tokens} * op.heads.num_query / (2 * context.pool->num_threads());
  const auto height = static_cast<int>(std::clamp<int64_t>(round_up(share, tile_rows), 12, block_rows));
  int32_t* first_tiles = context.first_tiles;
  first_tiles[0] = 0;
  int32_t num_keys = 0;
  for (int i = 0; i < batch.num_slices; ++i) {
    const Slice& slice = batch.slices[i];
    first_tiles[i + 1] = first_tiles[i] + ceil_div(slice.num_tokens * group, height);
    num_keys = std::max({num_keys, slice.position + slice.num_tokens, slice.prefix_keys});
  }
  const int64_t num_tiles = first_tiles[batch.num_slices];
  const int64_t num_tasks = num_tiles * op.heads.num_kv;
  const auto with_tile = [&](int64_t task, int thread, const auto& visit) {
    // A slice's last tiles see the most keys, so they start first.
    const auto tile = static_cast<int32_t>(num_tiles - 1 - task % num_tiles);
    const int64_t index = std::upper_bound(first_tiles, first_tiles + batch.num_slices, tile) - first_tiles - 1;
    const Slice& slice = batch.slices[index];
    const int first_query = (tile - first_tiles[index]) * height;
    const int num_queries = std::min(height, slice.num_tokens * group - first_query);
    with_cache_type(op.cache.dtype, [&]<class T>(T) {
      visit(AttentionTile<T>(op, slice, static_cast<int>(task / num_tiles), first_query, num_queries,
                             context.scratch[thread]));
    });
  };

  // Where there are few tiles for the threads, several tasks share each.
  ThreadPool& pool = *context.pool;
  const Partials partials{context.partials, op.heads, ceil_div(num_keys, segment_keys)};
  const int64_t wanted_parts = ceil_div<int64_t>(4 * (pool.num_threads() - 1), std::max<int64_t>(num_tasks, 1));
  const auto num_parts = static_cast<int>(std::min<int64_t>(wanted_parts, partials.num_segments));
  if (num_parts > 1 && partials.fit(batch.num_tokens)) {
    pool.run(num_tasks * num_parts, [&](int64_t task, int thread) {
      const auto part = static_cast<int>(task % num_parts);
      with_tile(task / num_parts, thread, [&](auto&& tile) { tile.run_part(part, num_parts, partials); });
    });
    pool.run(num_tasks,
             [&](int64_t task, int thread) { with_tile(task, thread, [&](auto&& tile) { tile.merge(partials); }); });
  } else {
    pool.run(num_tasks, [&](int64_t task, int thread) { with_tile(task, thread, [](auto&& tile) { tile.run(); }); });
  }
  quantize(context, op.out, op.quantized);
}

}  // namespace
}  // namespace tessera::cpu
