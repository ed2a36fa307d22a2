// The register-blocked matrix product under `linear` and `attention`. Each result is one chain of multiply-adds in
// order of depth, whatever tile it falls in: that is what makes the back end independent of batching.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

constexpr int panel_width = 2 * lanes;

// What becomes of the sums that a product finds. Continued ones start its chains, so that where a product is cut in
// two makes no difference; added ones keep long chains from losing digits.
enum class Earlier : uint8_t { replaced, added, continued };

// The hardware's prefetcher stops at each page's end. A prefetch past the operand's end is harmless.
constexpr int prefetch_bytes = 4096;

// One row is bound by memory, and a Xeon core reads 40% more from four places at once than from one.
constexpr int lone_row_panels = 4;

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
  Earlier earlier = Earlier::replaced;
  int right_stride = panel_width;
  int64_t ahead = prefetch_bytes / sizeof(T);  // from an element of `right` to the one to prefetch
};

// Cuts rows into tiles of even height, since a low one has too few sums to hide an instruction's latency: 13 rows are
// 7 and 6.
struct Tiles {
  Tiles(int num_rows, int max_height)
      : count(ceil_div(num_rows, max_height)), lowest(num_rows / count), num_taller(num_rows % count) {}

  int first_row(int tile) const { return tile * lowest + std::min(tile, num_taller); }
  int height(int tile) const { return lowest + (tile < num_taller); }

  int count;
  int lowest;
  int num_taller;
};

template <class T>
inline void load_panel_row(const T* from, Floats* to) {
  if constexpr (std::is_same_v<T, PairedBf16>) {
    const Ints pairs = load_words(from);
    to[0] = Floats(pairs << 16);
    to[1] = Floats(pairs & ~0xffff);
  } else if constexpr (std::is_same_v<T, Bf16Pair>) {
    to[0] = Floats(load_words(from));
    to[1] = Floats(load_words(from + lanes));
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

template <int Rows, int NumPanels, class T>
void multiply_tile(const Product<T>& product, int first_row, int first_panel) {
  const float* left = product.left + first_row * left_stride;
  const T* right = product.right + first_panel * product.panel_stride;
  const int stride = product.sums_stride;
  float* to = product.sums + first_row * stride + first_panel * panel_width;
  const Earlier earlier = product.earlier;
  Floats sums[Rows][2 * NumPanels] = {};
  if (earlier == Earlier::continued) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < 2 * NumPanels; ++i) sums[row][i] = load(to + row * stride + i * lanes);
    }
  }
  for (const float* end = left + product.depth; left != end; ++left, right += product.right_stride) {
    Floats columns[2 * NumPanels];
#pragma GCC unroll 4
    for (int panel = 0; panel < NumPanels; ++panel) {
      const T* from = right + panel * product.panel_stride;
      prefetch_panel_row(from + product.ahead);
      load_panel_row(from, &columns[2 * panel]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(left[row * left_stride]);
#pragma GCC unroll 8
      for (int i = 0; i < 2 * NumPanels; ++i) {
        if constexpr (std::is_same_v<T, Bf16Pair>) {
          sums[row][i] = multiply_add(factor, columns[i], sums[row][i], T{});
        } else {
          sums[row][i] = multiply_add(factor, columns[i], sums[row][i]);
        }
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row, to += stride) {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * NumPanels; ++i) {
      store(to + i * lanes, earlier == Earlier::added ? load(to + i * lanes) + sums[row][i] : sums[row][i]);
    }
  }
}

template <int MaxRows, int NumPanels, class T>
inline void multiply_rows(const Product<T>& product, int first_row, int num_rows, int first_panel) {
  if (num_rows == MaxRows) return multiply_tile<MaxRows, NumPanels>(product, first_row, first_panel);
  if constexpr (MaxRows > 1) multiply_rows<MaxRows - 1, NumPanels>(product, first_row, num_rows, first_panel);
}

template <int MaxRows, class T>
void multiply_panels(const Product<T>& product, int first_panel = 0) {
  const Tiles tiles(product.num_rows, MaxRows);
  for (int panel = first_panel; panel < product.num_panels; ++panel) {
    for (int tile = 0; tile < tiles.count; ++tile) {
      multiply_rows<MaxRows, 1>(product, tiles.first_row(tile), tiles.height(tile), panel);
    }
  }
}

template <class T>
void multiply(const Product<T>& product) {
  int panel = 0;
  for (; product.num_rows == 1 && panel + lone_row_panels <= product.num_panels; panel += lone_row_panels) {
    multiply_tile<1, lone_row_panels>(product, 0, panel);
  }
  // Few rows have too few sums to hide a multiply-add's latency, so they take two panels at a time.
  constexpr int few_rows = tile_rows / 3;
  for (; product.num_rows <= few_rows && panel + 2 <= product.num_panels; panel += 2) {
    multiply_rows<few_rows, 2>(product, 0, product.num_rows, panel);
  }
  multiply_panels<tile_rows>(product, panel);
}

}  // namespace
}  // namespace tessera::cpu
