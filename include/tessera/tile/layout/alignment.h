// Whether a tensor can be moved in pieces wider than an element.
#pragma once

#include "tessera/tile/layout/tensor_view.h"

namespace tessera::tile {
namespace detail {

TESSERA_HOST_DEVICE constexpr int64_t power_of_two_in(int64_t value) { return value == 0 ? 1 << 30 : value & -value; }

// The largest power of two n for which n elements along `axis`, from any multiple of n, are neighbours in memory and
// start at an offset that is a multiple of n. Of a layout that is not known, nothing is assumed.
template <class L>
TESSERA_HOST_DEVICE constexpr int64_t run_length(const L& layout, int axis) {
  if constexpr (LinearLayout<L>) {
    int64_t other_steps = 0;
    for (int each = 0; each < CoordOf<L>::rank; ++each) {
      CoordOf<L> unit;
      unit[each] = 1;
      if (each == axis && layout(unit) != 1) return 1;
      if (each != axis) other_steps |= layout(unit);
    }
    return power_of_two_in(other_steps);
  } else {
    return 1;
  }
}

template <int group>
TESSERA_HOST_DEVICE constexpr int64_t run_length(const RowMajorInterleaved<group>& layout, int axis) {
  return axis == 0 ? power_of_two_in(group | layout.stride) : 1;
}

template <int group>
TESSERA_HOST_DEVICE constexpr int64_t run_length(const ColumnMajorInterleaved<group>& layout, int axis) {
  return axis == 1 ? power_of_two_in(group | layout.stride) : 1;
}

template <int block_rows, int block_columns>
TESSERA_HOST_DEVICE constexpr int64_t run_length(const BlockLinear<block_rows, block_columns>&, int axis) {
  return axis == 1 ? power_of_two_in(block_columns) : 1;
}

template <int num_rows, int element_bytes, int panel_bytes>
TESSERA_HOST_DEVICE constexpr int64_t run_length(const Swizzled<num_rows, element_bytes, panel_bytes>&, int axis) {
  return axis == 1 ? 16 / element_bytes : 1;
}

template <class L>
TESSERA_HOST_DEVICE constexpr int64_t run_length(const Shifted<L>& layout, int axis) {
  return power_of_two_in(run_length(layout.whole, axis) | layout.origin[axis]);
}

}  // namespace detail

// `bytes` is a power of two, here and below.
TESSERA_HOST_DEVICE inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

template <class T>
TESSERA_HOST_DEVICE bool is_aligned(PlanarPointer<T> pointer, int bytes) {
  return is_aligned(pointer.real, bytes) && is_aligned(pointer.imag, bytes);
}

// Whether the tensor divides, along `axis`, into contiguous pieces of `bytes` whose addresses are multiples of `bytes`.
template <class T, class L>
TESSERA_HOST_DEVICE bool is_aligned(const TensorRef<T, L>& tensor, int bytes, int axis) {
  return is_aligned(tensor.data, bytes) && detail::run_length(tensor.layout, axis) >=
                                               ceil_div(8 * bytes, element_bits<typename detail::Element<T>::Stored>);
}

// The same, along some axis.
template <class T, class L>
TESSERA_HOST_DEVICE bool is_aligned(const TensorRef<T, L>& tensor, int bytes) {
  bool aligned = false;
  for (int axis = 0; axis < CoordOf<L>::rank; ++axis) aligned = aligned || is_aligned(tensor, bytes, axis);
  return aligned;
}

}  // namespace tessera::tile
