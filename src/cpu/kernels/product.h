// The register-blocked matrix product under `linear` and `attention`. Each result is one chain of multiply-adds in
// order of depth, whatever tile it falls in: that is what makes the back end independent of batching.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

constexpr int panel_width = 2 * lanes;

// sums[row][panel * panel_width + i] (+)= the sum over k of left[row][k] * right[panel][k][i]
template <class T>
struct Product {
  const float* left = nullptr;  // rows are left_stride apart
  int num_rows = 0;
  int depth = 0;
  const T* right = nullptr;
  int num_panels = 0;
  int64_t panel_stride = 0;
  float* sums = nullptr;
  int sums_stride = 0;
  bool accumulate = false;
};

template <class T>
inline void load_panel_row(const T* from, Floats* to) {
  if constexpr (std::is_same_v<T, Bf16>) {
    Ints pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    to[0] = Floats(pairs << 16);
    to[1] = Floats(pairs & ~0xffff);
  } else {
    to[0] = load(from);
    to[1] = load(from + lanes);
  }
}

// Into the second-level cache, which allows more misses in flight than the first.
template <class T>
inline void prefetch_panel_row(const T* row) {
  for (size_t i = 0; i < panel_width; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
}

// The hardware's prefetcher stops at each page's end. A prefetch past the operand's end is harmless.
constexpr int prefetch_bytes = 4096;

template <int Rows, int NumPanels, class T>
void multiply_tile(const Product<T>& product, int first_row, int first_panel) {
  const float* left = product.left + first_row * left_stride;
  const T* right = product.right + first_panel * product.panel_stride;
  Floats sums[Rows][2 * NumPanels] = {};
  for (const float* end = left + product.depth; left != end; ++left, right += panel_width) {
    Floats columns[2 * NumPanels];
#pragma GCC unroll 4
    for (int panel = 0; panel < NumPanels; ++panel) {
      const T* from = right + panel * product.panel_stride;
      prefetch_panel_row(from + prefetch_bytes / sizeof(T));
      load_panel_row(from, &columns[2 * panel]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(left[row * left_stride]);
#pragma GCC unroll 8
      for (int i = 0; i < 2 * NumPanels; ++i) sums[row][i] = multiply_add(factor, columns[i], sums[row][i]);
    }
  }
  const bool accumulate = product.accumulate;
  const int stride = product.sums_stride;
  float* to = product.sums + first_row * stride + first_panel * panel_width;
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row, to += stride) {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * NumPanels; ++i) {
      store(to + i * lanes, accumulate ? load(to + i * lanes) + sums[row][i] : sums[row][i]);
    }
  }
}

template <int MaxRows, int NumPanels, class T>
inline void multiply_rows(const Product<T>& product, int first_row, int num_rows, int first_panel) {
  if (num_rows == MaxRows) return multiply_tile<MaxRows, NumPanels>(product, first_row, first_panel);
  if constexpr (MaxRows > 1) multiply_rows<MaxRows - 1, NumPanels>(product, first_row, num_rows, first_panel);
}

template <class T>
void multiply(const Product<T>& product) {
  // Few rows have too few sums to hide a multiply-add's latency, so they take two panels at a time.
  constexpr int few_rows = tile_rows / 3;
  const int num_pairs = product.num_rows <= few_rows ? product.num_panels / 2 : 0;
  for (int pair = 0; pair < num_pairs; ++pair) multiply_rows<few_rows, 2>(product, 0, product.num_rows, 2 * pair);
  // For the same reason tiles are of even height: 13 rows are 7 and 6.
  const int num_tiles = ceil_div(product.num_rows, tile_rows);
  const int height = product.num_rows / num_tiles;
  const int num_taller = product.num_rows % num_tiles;
  for (int panel = 2 * num_pairs; panel < product.num_panels; ++panel) {
    for (int tile = 0; tile < num_tiles; ++tile) {
      multiply_rows<tile_rows, 1>(product, tile * height + std::min(tile, num_taller), height + (tile < num_taller),
                                  panel);
    }
  }
}

}  // namespace
}  // namespace tessera::cpu
