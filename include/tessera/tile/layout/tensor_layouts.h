// Layouts whose coordinates are not a row and a column. They have the members that layouts.h describes.
#pragma once

#include "tessera/tile/layout/layouts.h"

namespace tessera::tile {

// A stride for each axis.
template <int rank>
struct StridedN {
  using Coordinate = CoordN<rank>;
  static constexpr bool is_linear = true;

  int64_t strides[rank] = {};

  // The last axis is contiguous.
  TESSERA_HOST_DEVICE static constexpr StridedN packed(Coordinate extent) {
    StridedN layout;
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; stride *= extent[axis--]) layout.strides[axis] = stride;
    return layout;
  }

  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coordinate extent) const { return detail::past_last(*this, extent); }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coordinate at) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank; ++axis) offset += at[axis] * strides[axis];
    return offset;
  }

  // Each stride must step over all that the shorter ones reach.
  TESSERA_HOST_DEVICE constexpr Coordinate inverse(int64_t offset) const {
    return detail::divide_by_strides<Coordinate>(offset, strides);
  }
};

// Coordinates are (place in a line, line), whatever the lines mean.
struct PitchLinear {
  using Coordinate = CoordN<2>;
  static constexpr bool is_linear = true;

  int64_t pitch = 0;  // elements

  TESSERA_HOST_DEVICE static constexpr PitchLinear packed(Coordinate extent) { return {extent[0]}; }
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coordinate extent) const { return detail::past_last(*this, extent); }
  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coordinate at) const { return at[1] * pitch + at[0]; }

  TESSERA_HOST_DEVICE constexpr Coordinate inverse(int64_t offset) const {
    return {static_cast<int32_t>(offset % pitch), static_cast<int32_t>(offset / pitch)};
  }
};

// Coordinates are (image, row, pixel, channel), and channels are contiguous.
struct Nhwc {
  using Coordinate = CoordN<4>;
  static constexpr bool is_linear = true;

  int64_t image_stride = 0;
  int64_t row_stride = 0;
  int64_t pixel_stride = 0;

  TESSERA_HOST_DEVICE static constexpr Nhwc packed(Coordinate extent) {
    const auto all = StridedN<4>::packed(extent);
    return {all.strides[0], all.strides[1], all.strides[2]};
  }

  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coordinate extent) const { return detail::past_last(*this, extent); }

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coordinate at) const {
    return at[0] * image_stride + at[1] * row_stride + at[2] * pixel_stride + at[3];
  }

  TESSERA_HOST_DEVICE constexpr Coordinate inverse(int64_t offset) const {
    return detail::divide_by_strides<Coordinate>(offset, {image_stride, row_stride, pixel_stride, 1});
  }
};

}  // namespace tessera::tile
