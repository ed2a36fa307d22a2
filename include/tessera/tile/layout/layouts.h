// Layouts: values that map a matrix coordinate to an offset in elements, on the host and the device alike.
#pragma once

#include <concepts>
#include <cstdint>

#include "tessera/detail/portable.h"

namespace tessera::tile {

struct Coord {
  int32_t row = 0;
  int32_t column = 0;

  constexpr bool operator==(const Coord&) const = default;
};

template <class L>
concept Layout = requires(const L layout, Coord at) {
  { layout(at) } -> std::convertible_to<int64_t>;
};

struct RowMajor {
  int64_t stride = 0;

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const { return at.row * stride + at.column; }
};

// Any two strides, so a matrix and its transpose have one type.
struct Strided {
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const {
    return at.row * row_stride + at.column * column_stride;
  }
};

// Row-major blocks, themselves in row-major order. Whoever walks along a band of rows reads memory front to back.
template <int block_rows, int block_columns>
struct BlockLinear {
  int32_t num_columns = 0;

  TESSERA_HOST_DEVICE constexpr int32_t blocks_per_band() const { return ceil_div(num_columns, block_columns); }

  // Elements to allocate: edge blocks are whole.
  TESSERA_HOST_DEVICE constexpr int64_t capacity(int32_t num_rows) const {
    return round_up(int64_t{num_rows}, block_rows) * blocks_per_band() * block_columns;
  }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const {
    const int64_t block = int64_t{at.row / block_rows} * blocks_per_band() + at.column / block_columns;
    return (block * block_rows + at.row % block_rows) * block_columns + at.column % block_columns;
  }
};

// Shared memory as TMA and wgmma arrange it: panels `panel_bytes` wide, one after another, in which the 16-byte pieces
// of a row are permuted so that eight rows of one column of pieces lie in different banks.
template <int num_rows, int element_bytes, int panel_bytes = 128>
struct Swizzled {
  static_assert(panel_bytes == 32 || panel_bytes == 64 || panel_bytes == 128, "the hardware has these three swizzles");
  static_assert(num_rows % 8 == 0, "the pattern repeats every eight rows");

  static constexpr int panel_columns = panel_bytes / element_bytes;

  TESSERA_HOST_DEVICE constexpr int32_t operator()(Coord at) const {
    const int32_t panel = at.column / panel_columns;
    const int32_t byte = (panel * num_rows + at.row) * panel_bytes + at.column % panel_columns * element_bytes;
    return (byte ^ ((byte >> 7) & (panel_bytes / 16 - 1)) << 4) / element_bytes;
  }
};

}  // namespace tessera::tile
