// Coordinates of any rank. An extent is the coordinate just past the last element on every axis.
#pragma once

#include <cstdint>

#include "tessera/detail/portable.h"

namespace tessera::tile {

// A matrix's.
struct Coord {
  static constexpr int rank = 2;

  int32_t row = 0;
  int32_t column = 0;

  TESSERA_HOST_DEVICE constexpr int32_t& operator[](int axis) { return axis == 0 ? row : column; }
  TESSERA_HOST_DEVICE constexpr int32_t operator[](int axis) const { return axis == 0 ? row : column; }
  constexpr bool operator==(const Coord&) const = default;
};

template <int num_axes>
struct CoordN {
  static constexpr int rank = num_axes;

  int32_t axes[num_axes] = {};

  TESSERA_HOST_DEVICE constexpr int32_t& operator[](int axis) { return axes[axis]; }
  TESSERA_HOST_DEVICE constexpr int32_t operator[](int axis) const { return axes[axis]; }
  constexpr bool operator==(const CoordN&) const = default;
};

namespace detail {

template <class C>
concept Coordinate = std::is_same_v<C, Coord> || std::is_same_v<C, CoordN<C::rank>>;

}  // namespace detail

template <detail::Coordinate C>
TESSERA_HOST_DEVICE constexpr C operator+(C a, C b) {
  for (int axis = 0; axis < C::rank; ++axis) a[axis] += b[axis];
  return a;
}

template <detail::Coordinate C>
TESSERA_HOST_DEVICE constexpr C operator-(C a, C b) {
  for (int axis = 0; axis < C::rank; ++axis) a[axis] -= b[axis];
  return a;
}

namespace detail {

template <Coordinate C>
TESSERA_HOST_DEVICE constexpr int64_t volume(C extent) {
  int64_t count = 1;
  for (int axis = 0; axis < C::rank; ++axis) count *= extent[axis] > 0 ? extent[axis] : 0;
  return count;
}

// The coordinate that comes `index`th when the last axis counts fastest.
template <Coordinate C>
TESSERA_HOST_DEVICE constexpr C nth_coord(int64_t index, C extent) {
  C at;
  for (int axis = C::rank - 1; axis > 0; --axis) {
    at[axis] = static_cast<int32_t>(index % extent[axis]);
    index /= extent[axis];
  }
  at[0] = static_cast<int32_t>(index);
  return at;
}

// The capacity of a layout whose offsets grow along every axis.
template <class L, Coordinate C>
TESSERA_HOST_DEVICE constexpr int64_t past_last(const L& layout, C extent) {
  if (volume(extent) == 0) return 0;
  for (int axis = 0; axis < C::rank; ++axis) --extent[axis];
  return layout(extent) + 1;
}

// Undoes a sum of coordinates times strides, longest stride first; of equal strides, the first axis takes all.
template <Coordinate C>
TESSERA_HOST_DEVICE constexpr C divide_by_strides(int64_t offset, const int64_t (&strides)[C::rank]) {
  C at;
  for (int step = 0; step < C::rank; ++step) {
    int longest = -1;
    for (int axis = 0; axis < C::rank; ++axis) {
      if (strides[axis] > 0 && strides[axis] <= offset && (longest < 0 || strides[axis] > strides[longest])) {
        longest = axis;
      }
    }
    if (longest < 0) break;
    at[longest] = static_cast<int32_t>(offset / strides[longest]);
    offset %= strides[longest];
  }
  return at;
}

}  // namespace detail
}  // namespace tessera::tile
