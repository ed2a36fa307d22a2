// The GEMM's index maths: its configuration, how weights are packed, and which block computes what.
#pragma once

#include "tessera/tile/layout/layouts.h"

namespace tessera::tile::detail {

// out[row][column] = sum over k of in[row][k] * weight[column][k]. Weights are wgmma's 64-row operand and rows of the
// input are its width, so one kernel serves 1 row and 100,000.
struct GemmConfig {
  int rows = 256;     // of an output tile: a wgmma width
  int columns = 128;  // of an output tile: 64 for each consumer warpgroup
  int multicast = 1;  // blocks, side by side in the output, that share one load of the input
};

inline constexpr int gemm_depth = 64;  // of a stage
inline constexpr int max_gemm_splits = 8;

using PackedWeightLayout = BlockLinear<64, gemm_depth>;

// A gated weight alternates eight gates with the eight values that they gate, which puts each pair in one thread's
// accumulators. `index` counts gates, or values.
TESSERA_HOST_DEVICE constexpr int32_t gated_column(int32_t index, bool is_value) {
  return index / 8 * 16 + index % 8 + (is_value ? 8 : 0);
}

TESSERA_HOST_DEVICE constexpr int32_t gated_index(int32_t column) { return column / 16 * 8 + column % 8; }

// Numbers the tiles so that those in flight together form a near-square patch, whose operands stay in L2: down a band
// of rows, then to the next column, then to the next band.
struct TileOrder {
  int32_t num_rows = 0;  // in tiles
  int32_t num_columns = 0;
  int32_t band_rows = 8;

  TESSERA_HOST_DEVICE constexpr int32_t size() const { return num_rows * num_columns; }

  TESSERA_HOST_DEVICE constexpr Coord operator[](int32_t index) const {
    const int32_t first_row = index / (band_rows * num_columns) * band_rows;
    const int32_t height = num_rows - first_row < band_rows ? num_rows - first_row : band_rows;
    const int32_t in_band = index - first_row * num_columns;
    return {first_row + in_band % height, in_band / height};
  }
};

struct Range {
  int32_t begin = 0;
  int32_t end = 0;
};

// Part `index` of `count` nearly equal parts of [0, total).
TESSERA_HOST_DEVICE constexpr Range even_part(int32_t total, int32_t index, int32_t count) {
  return {total * index / count, total * (index + 1) / count};
}

// The fewest workers that finish `num_items` in as few rounds as `max_workers` would. All then end together, which a
// kernel bound by memory bandwidth needs: a last round of a few blocks cannot keep the bus busy.
constexpr int32_t balanced_workers(int32_t num_items, int32_t max_workers) {
  return ceil_div(num_items, ceil_div(num_items, max_workers));
}

}  // namespace tessera::tile::detail
