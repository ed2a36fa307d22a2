// `attention`, with a running softmax over blocks of keys. Blocks start at multiples of block_keys in the sequence,
// wherever its pages and chunks do, so a query meets the same sums in prefill and in decode.
#pragma once

#include "cpu/kernels/pages.h"
#include "cpu/kernels/product.h"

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
        scratch_(scratch) {}

  void run() {
    for (int row = 0; row < num_queries_; ++row) {
      widen(head_in(op_.qkv, row), scratch_.left + row * left_stride, size_);
      std::fill_n(sums(row), padded_size_, 0.f);
      num_visible_[row] = slice_.position + (first_query_ + row) / group_ + 1;
      highest_[row] = -infinity;
      store(totals_[row], Floats{});
    }
    const int num_keys = num_visible_[num_queries_ - 1];
    int first_row = 0;  // earlier queries see nothing of this block
    for (int first_key = 0; first_key < num_keys; first_key += block_keys) {
      while (num_visible_[first_row] <= first_key) ++first_row;
      attend(first_row, first_key, std::min(block_keys, num_keys - first_key));
    }
    for (int row = 0; row < num_queries_; ++row) {
      const float total = sum_of(load(totals_[row]));
      float* out = head_in(op_.out, row);
      for (int i = 0; i < size_; i += lanes) store(out + i, load(sums(row) + i) / total, size_ - i);
    }
  }

 private:
  static_assert(max_head_size + block_keys <= left_stride, "a row of `left` holds a query, then its scores");
  float* scores(int row) const { return scratch_.left + row * left_stride + padded_size_; }
  float* sums(int row) const { return scratch_.sums + row * padded_size_; }

  float* head_in(const Matrix& matrix, int row) const {
    const int query = first_query_ + row;
    return row_of(matrix, slice_.first_token + query / group_) + (kv_head_ * group_ + query % group_) * size_;
  }

  void attend(int first_row, int first_key, int num_keys) {
    unpack(first_key, num_keys);
    multiply<float>({.left = scratch_.left + first_row * left_stride,
                     .num_rows = num_queries_ - first_row,
                     .depth = size_,
                     .right = scratch_.keys,
                     .num_panels = ceil_div(num_keys, panel_width),
                     .panel_stride = size_ * panel_width,
                     .sums = scores(first_row),
                     .sums_stride = left_stride});
    for (int row = first_row; row < num_queries_; ++row) weigh(row, num_visible_[row] - first_key);
    multiply<float>({.left = scores(first_row),
                     .num_rows = num_queries_ - first_row,
                     .depth = num_keys,
                     .right = scratch_.values,
                     .num_panels = padded_size_ / panel_width,
                     .panel_stride = block_keys * panel_width,
                     .sums = sums(first_row),
                     .sums_stride = padded_size_,
                     .accumulate = true});
  }

  // The page that holds a position, advanced to it.
  HeadPage<T> stored_at(int position) const {
    const int page_size = op_.batch.page_size;
    const int32_t index = op_.batch.pages[slice_.first_page + position / page_size];
    return head_page<T>(op_.cache, op_.heads, page_size, index, kv_head_, position % page_size);
  }

  // Widens a block into panels, and prefetches the next one, whose pages the hardware cannot guess. Keys past
  // `num_keys` may be anything, since their scores are masked; such values are never read.
  void unpack(int first_key, int num_keys) const {
    const int page_size = op_.batch.page_size;
    for (int key = 0; key < num_keys;) {
      const int position = first_key + key;
      const HeadPage<T> here = stored_at(position);
      const HeadPage<T> next =
          position + block_keys < num_visible_[num_queries_ - 1] ? stored_at(position + block_keys) : here;
      const int run = std::min(page_size - position % page_size, block_keys - key);
      fill_panels(here.keys, next.keys, page_size, size_, key, run, scratch_.keys, size_);
      fill_panels(here.values, next.values, size_, std::min(run, num_keys - key), 0, size_,
                  scratch_.values + key * panel_width, block_keys);
      key += run;
    }
  }

  // Widens `num_rows` rows into `count` columns of panels that are `depth` rows deep, reading memory in order.
  static void fill_panels(const T* from, const T* next, int64_t stride, int num_rows, unsigned first_column,
                          unsigned count, float* panels, int64_t depth) {
    const unsigned skipped = first_column % panel_width;
    const unsigned lead = std::min(count, (panel_width - skipped) % panel_width);  // up to a panel's edge
    panels += (first_column - skipped) * depth;
    for (int row = 0; row < num_rows; ++row, from += stride, next += stride, panels += panel_width) {
      float* to = panels;
      if (skipped > 0) {
        widen(from, to + skipped, lead);
        to += depth * panel_width;
      }
      unsigned i = lead;
      for (; i + panel_width <= count; i += panel_width, to += depth * panel_width) {
        prefetch_panel_row(next + i);
        store(to, load(from + i));
        store(to + lanes, load(from + i + lanes));
      }
      if (i < count) widen(from + i, to, count - i);
    }
  }

  // Turns a row's scores into weights relative to its highest score so far, and rescales what it has summed.
  void weigh(int row, int num_visible) {
    constexpr int num_vectors = block_keys / lanes;
    float* row_scores = scores(row);
    Floats scaled[num_vectors];
    Floats highest = splat(highest_[row]);
#pragma GCC unroll 4
    for (int i = 0; i < num_vectors; ++i) {
      scaled[i] = load(row_scores + i * lanes) * op_.scale;
      if (num_visible < block_keys) scaled[i] = first_lanes(num_visible - i * lanes) ? scaled[i] : splat(-infinity);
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
      store(row_scores + i * lanes, weights);
    }
    store(totals_[row], total);
  }

  const Attention& op_;
  const Slice slice_;
  const int kv_head_;
  const int first_query_;
  const int num_queries_;
  ThreadScratch& scratch_;
  const int size_ = op_.heads.size;
  const int padded_size_ = round_up(size_, panel_width);
  const int group_ = op_.heads.num_query / op_.heads.num_kv;
  int num_visible_[block_rows] = {};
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
  for (int i = 0; i < batch.num_slices; ++i) {
    first_tiles[i + 1] = first_tiles[i] + ceil_div(batch.slices[i].num_tokens * group, height);
  }
  const int64_t num_tiles = first_tiles[batch.num_slices];
  context.pool->run(num_tiles * op.heads.num_kv, [&](int64_t task, int thread) {
    // A slice's last tiles see the most keys, so they start first.
    const auto tile = static_cast<int32_t>(num_tiles - 1 - task % num_tiles);
    const int64_t index = std::upper_bound(first_tiles, first_tiles + batch.num_slices, tile) - first_tiles - 1;
    const Slice& slice = batch.slices[index];
    const int first_query = (tile - first_tiles[index]) * height;
    const int num_queries = std::min(height, slice.num_tokens * group - first_query);
    with_element_type(op.cache.dtype, [&]<class T>(T) {
      AttentionTile<T>(op, slice, static_cast<int>(task / num_tiles), first_query, num_queries, context.scratch[thread])
          .run();
    });
  });
}

}  // namespace
}  // namespace tessera::cpu
