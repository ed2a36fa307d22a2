// The GEMM's index maths: its configuration, and which block computes what.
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

inline constexpr int max_gemm_splits = 8;
inline constexpr int max_gemm_experts = 256;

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
    if (num_rows == 1) return {0, index};  // a decode's first load waits for any division
    const int32_t first_row = index / (band_rows * num_columns) * band_rows;
    const int32_t height = num_rows - first_row < band_rows ? num_rows - first_row : band_rows;
    const int32_t in_band = index - first_row * num_columns;
    return {first_row + in_band % height, in_band / height};
  }
};

// A tile of the output. With experts, it ends where its expert's rows do.
struct GemmTile {
  Coord origin;
  int32_t end_row = 0;
  int32_t expert = 0;
};

// Numbers the tiles of a product with experts: expert by expert, and within one, down and then across.
struct ExpertTiles {
  int32_t first_rows[max_gemm_experts + 1];
  int32_t first_tile_rows[max_gemm_experts + 1];  // in tiles

  // `num_columns` is in tiles, and so is the column of the result.
  TESSERA_HOST_DEVICE constexpr GemmTile find(int32_t index, int32_t num_experts, int32_t num_columns,
                                              int32_t tile_rows) const {
    int32_t expert = 0;
    for (int32_t end = num_experts; end - expert > 1;) {
      const int32_t middle = (expert + end) / 2;
      if (first_tile_rows[middle] * num_columns <= index) {
        expert = middle;
      } else {
        end = middle;
      }
    }
    const int32_t height = first_tile_rows[expert + 1] - first_tile_rows[expert];
    index -= first_tile_rows[expert] * num_columns;
    return {{first_rows[expert] + index % height * tile_rows, index / height}, first_rows[expert + 1], expert};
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
TESSERA_HOST_DEVICE constexpr int32_t balanced_workers(int32_t num_items, int32_t max_workers) {
  return ceil_div(num_items, ceil_div(num_items, max_workers));
}

}  // namespace tessera::tile::detail
