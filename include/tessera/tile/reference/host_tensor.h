// A tensor that owns its memory on the host.
#pragma once

#include <cstddef>
#include <vector>

#include "tessera/tile/reference/elementwise.h"

namespace tessera::tile {
namespace detail {

// Where a tensor lies in one allocation. Planes start at multiples of 256 bytes, the real one first.
template <class T, class L>
struct Placement {
  L layout{};
  CoordOf<L> extent{};

  static Placement checked(CoordOf<L> extent, L layout) {
    double most_elements = 1;
    bool valid = true;
    for (int axis = 0; axis < CoordOf<L>::rank; ++axis) {
      valid = valid && extent[axis] >= 0;
      most_elements *= extent[axis];
    }
    if (!valid || most_elements > 0x1p48) {
      throw Error("a tensor cannot be " + text_of(extent) + ". Give sizes of 0 or more, and at most 2^48 elements.");
    }
    // The corners show a negative stride, or more rows than a fixed layout has.
    const int64_t capacity = layout.capacity(extent);
    for (int axis = 0; axis < CoordOf<L>::rank && most_elements > 0; ++axis) {
      CoordOf<L> corner;
      corner[axis] = extent[axis] - 1;
      if (layout(corner) < 0 || past_last(layout, extent) > capacity) {
        throw Error("this layout cannot hold " + text_of(extent) +
                    " elements. Give strides of 0 or more, and an extent that fits.");
      }
    }
    return {layout, extent};
  }

  size_t plane_bytes() const {
    return round_up(storage_bytes<typename Element<T>::Stored>(layout.capacity(extent)), 256);
  }

  size_t num_bytes() const { return plane_bytes() * (is_planar<T> ? 2 : 1); }

  // `U` is T or const T, and `Void` is as const as it.
  template <class U, class Void>
  TensorView<U, L> view(Void* memory) const {
    auto* first = static_cast<typename Element<U>::Stored*>(memory);
    if constexpr (is_planar<T>) {
      const size_t plane = plane_bytes() / sizeof *first;
      return {{first, first + plane}, layout, extent};
    } else {
      return {first, layout, extent};
    }
  }
};

}  // namespace detail

template <class T, Layout L>
class DeviceTensor;

// Starts as zeros, padding included.
template <class T, Layout L = RowMajor>
class HostTensor {
 public:
  explicit HostTensor(CoordOf<L> extent) : HostTensor(extent, L::packed(extent)) {}

  HostTensor(CoordOf<L> extent, L layout)
      : place_(detail::Placement<T, L>::checked(extent, layout)), lines_(place_.num_bytes() / sizeof(Line)) {}

  TensorView<T, L> view() { return place_.template view<T, void>(lines_.data()); }
  TensorView<const T, L> view() const { return place_.template view<const T, const void>(lines_.data()); }

 private:
  friend class DeviceTensor<T, L>;

  // Aligned as the device's memory is, so that is_aligned() gives one answer for both.
  struct alignas(256) Line {
    std::byte bytes[256];
  };

  detail::Placement<T, L> place_;
  std::vector<Line> lines_;
};

}  // namespace tessera::tile
