// Layouts: values that map a matrix coordinate to an offset in elements, on the host and the device alike.
//
// Beside the map, each has inverse(offset), which undoes it; capacity(extent), the elements to allocate; and
// packed(extent), which makes the layout with the least padding.
#pragma once

#include <concepts>
#include <cstdint>

#include "tessera/detail/portable.h"
#include "tessera/tile/layout/coord.h"

namespace tessera::tile {
namespace detail {

template <class L>
struct LayoutCoord {
  using Type = Coord;
};

template <class L>
  requires requires { typename L::Coordinate; }
struct LayoutCoord<L> {
  using Type = typename L::Coordinate;
};

// Whether layout(a + b) is layout(a) + layout(b), so that moving the origin only moves the pointer.
template <class L>
concept LinearLayout = L::is_linear;

}  // namespace detail

// Coord, unless the layout names another type as its `Coordinate`.
template <class L>
using CoordOf = typename detail::LayoutCoord<L>::Type;

template <class L>
concept Layout = requires(const L layout, CoordOf<L> at) {
  { layout(at) } -> std::convertible_to<int64_t>;
};

// Any two strides, so a matrix and its transpose have one type.
struct Strided {
  static constexpr bool is_linear = true;

  int64_t row_stride = 0;
  int64_t column_stride = 0;

  TESSERA_HOST_DEVICE static constexpr Strided packed(Coord extent) { return {extent.column, 1}; }
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const { return detail::past_last(*this, extent); }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const {
    return at.row * row_stride + at.column * column_stride;
  }

  // The longer stride must step over all that the shorter one reaches.
  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    return detail::divide_by_strides<Coord>(offset, {row_stride, column_stride});
  }
};

struct RowMajor {
  static constexpr bool is_linear = true;

  int64_t stride = 0;

  TESSERA_HOST_DEVICE static constexpr RowMajor packed(Coord extent) { return {extent.column}; }
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const { return detail::past_last(*this, extent); }
  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const { return at.row * stride + at.column; }
  TESSERA_HOST_DEVICE constexpr operator Strided() const { return {stride, 1}; }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    return {static_cast<int32_t>(offset / stride), static_cast<int32_t>(offset % stride)};
  }
};

struct ColumnMajor {
  static constexpr bool is_linear = true;

  int64_t stride = 0;

  TESSERA_HOST_DEVICE static constexpr ColumnMajor packed(Coord extent) { return {extent.row}; }
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const { return detail::past_last(*this, extent); }
  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const { return at.column * stride + at.row; }
  TESSERA_HOST_DEVICE constexpr operator Strided() const { return {1, stride}; }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    return {static_cast<int32_t>(offset % stride), static_cast<int32_t>(offset / stride)};
  }
};

enum class Major : uint8_t { row, column };

// Row-major or column-major, chosen at run time.
struct AnyMajor {
  static constexpr bool is_linear = true;

  int64_t stride = 0;
  Major order = Major::row;

  TESSERA_HOST_DEVICE static constexpr AnyMajor packed(Coord extent, Major order = Major::row) {
    return {order == Major::row ? extent.column : extent.row, order};
  }

  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const { return detail::past_last(*this, extent); }
  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const { return operator Strided()(at); }

  TESSERA_HOST_DEVICE constexpr operator Strided() const {
    return order == Major::row ? Strided{stride, 1} : Strided{1, stride};
  }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    return order == Major::row ? RowMajor{stride}.inverse(offset) : ColumnMajor{stride}.inverse(offset);
  }
};

// Bands of `group` rows, `stride` apart. Within a band, the elements of one column are neighbours.
template <int group>
struct RowMajorInterleaved {
  int64_t stride = 0;

  TESSERA_HOST_DEVICE static constexpr RowMajorInterleaved packed(Coord extent) {
    return {int64_t{extent.column} * group};
  }

  // The last band is whole.
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const {
    return detail::past_last(*this, Coord{round_up(extent.row, group), extent.column});
  }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const {
    return at.row / group * stride + int64_t{at.column} * group + at.row % group;
  }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    const int64_t rest = offset % stride;
    return {static_cast<int32_t>(offset / stride * group + rest % group), static_cast<int32_t>(rest / group)};
  }
};

// Its transpose: bands of `group` columns.
template <int group>
struct ColumnMajorInterleaved {
  int64_t stride = 0;

  TESSERA_HOST_DEVICE static constexpr ColumnMajorInterleaved packed(Coord extent) {
    return {int64_t{extent.row} * group};
  }

  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const {
    return RowMajorInterleaved<group>{stride}.capacity({extent.column, extent.row});
  }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const {
    return RowMajorInterleaved<group>{stride}({at.column, at.row});
  }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    const Coord at = RowMajorInterleaved<group>{stride}.inverse(offset);
    return {at.column, at.row};
  }
};

// Row-major blocks, themselves in row-major order. Whoever walks along a band of rows reads memory front to back.
template <int block_rows, int block_columns>
struct BlockLinear {
  int32_t num_columns = 0;

  TESSERA_HOST_DEVICE static constexpr BlockLinear packed(Coord extent) { return {extent.column}; }
  TESSERA_HOST_DEVICE constexpr int32_t blocks_per_band() const { return ceil_div(num_columns, block_columns); }

  // Edge blocks are whole.
  TESSERA_HOST_DEVICE constexpr int64_t capacity(int32_t num_rows) const {
    return round_up(int64_t{num_rows}, block_rows) * blocks_per_band() * block_columns;
  }

  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const { return capacity(extent.row); }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const {
    const int64_t block = int64_t{at.row / block_rows} * blocks_per_band() + at.column / block_columns;
    return (block * block_rows + at.row % block_rows) * block_columns + at.column % block_columns;
  }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    const Coord block = RowMajor{blocks_per_band()}.inverse(offset / (block_rows * block_columns));
    const Coord within = RowMajor{block_columns}.inverse(offset % (block_rows * block_columns));
    return {block.row * block_rows + within.row, block.column * block_columns + within.column};
  }
};

// Shared memory as TMA and wgmma arrange it: panels `panel_bytes` wide, one after another, in which the 16-byte pieces
// of a row are permuted so that eight rows of one column of pieces lie in different banks.
template <int num_rows, int element_bytes, int panel_bytes = 128>
struct Swizzled {
  static_assert(panel_bytes == 32 || panel_bytes == 64 || panel_bytes == 128, "the hardware has these three swizzles");
  static_assert(num_rows % 8 == 0, "the pattern repeats every eight rows");

  static constexpr int panel_columns = panel_bytes / element_bytes;

  TESSERA_HOST_DEVICE static constexpr Swizzled packed(Coord) { return {}; }

  // Panels are whole.
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coord extent) const {
    return int64_t{num_rows} * round_up(extent.column, panel_columns);
  }

  TESSERA_HOST_DEVICE constexpr int32_t operator()(Coord at) const {
    const int32_t panel = at.column / panel_columns;
    return permute((panel * num_rows + at.row) * panel_bytes + at.column % panel_columns * element_bytes);
  }

  TESSERA_HOST_DEVICE constexpr Coord inverse(int64_t offset) const {
    const int32_t plain = permute(static_cast<int32_t>(offset) * element_bytes), line = plain / panel_columns;
    return {line % num_rows, line / num_rows * panel_columns + plain % panel_columns};
  }

 private:
  // From bytes to elements. The permutation is its own inverse.
  TESSERA_HOST_DEVICE static constexpr int32_t permute(int32_t byte) {
    return (byte ^ ((byte >> 7) & (panel_bytes / 16 - 1)) << 4) / element_bytes;
  }
};

}  // namespace tessera::tile
