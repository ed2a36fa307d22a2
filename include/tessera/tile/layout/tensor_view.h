// A reference that knows its extent.
#pragma once

#include "tessera/tile/layout/tensor_ref.h"

namespace tessera::tile {

template <class T, Layout L>
struct TensorView {
  PointerTo<T> data{};
  L layout{};
  CoordOf<L> extent{};

  TESSERA_HOST_DEVICE constexpr TensorRef<T, L> ref() const { return {data, layout}; }
  TESSERA_HOST_DEVICE constexpr decltype(auto) operator[](CoordOf<L> at) const { return ref()[at]; }
  TESSERA_HOST_DEVICE constexpr ValueOf<T> load(CoordOf<L> at) const { return ref()[at]; }

  template <class... Indices>
  TESSERA_HOST_DEVICE constexpr decltype(auto) operator()(Indices... indices) const {
    return ref()(indices...);
  }

  TESSERA_HOST_DEVICE constexpr int64_t size() const { return detail::volume(extent); }
  TESSERA_HOST_DEVICE constexpr int64_t capacity() const { return layout.capacity(extent); }

  TESSERA_HOST_DEVICE constexpr bool contains(CoordOf<L> at) const {
    bool inside = true;
    for (int axis = 0; axis < CoordOf<L>::rank; ++axis) inside = inside && at[axis] >= 0 && at[axis] < extent[axis];
    return inside;
  }

  // The part that starts at `origin`, which is not negative, cut off where this view ends.
  TESSERA_HOST_DEVICE constexpr auto subview(CoordOf<L> origin, CoordOf<L> wanted) const {
    for (int axis = 0; axis < CoordOf<L>::rank; ++axis) {
      const int32_t left = extent[axis] > origin[axis] ? extent[axis] - origin[axis] : 0;
      if (wanted[axis] > left) wanted[axis] = left;
    }
    const auto moved = ref().offset(origin);
    return TensorView<T, decltype(moved.layout)>{moved.data, moved.layout, wanted};
  }

  template <class ToT, class ToL>
    requires detail::Widens<T, L, ToT, ToL>
  TESSERA_HOST_DEVICE constexpr operator TensorView<ToT, ToL>() const {
    return {data, layout, extent};
  }

  template <class ToT, class ToL>
    requires detail::Widens<T, L, ToT, ToL>
  TESSERA_HOST_DEVICE constexpr operator TensorRef<ToT, ToL>() const {
    return {data, layout};
  }
};

template <class T, class L>
TensorView(T*, L, CoordOf<L>) -> TensorView<T, L>;
template <class T, class L>
TensorView(PlanarPointer<T>, L, CoordOf<L>) -> TensorView<Planar<T>, L>;
template <class T, class L>
TensorView(PlanarPointer<const T>, L, CoordOf<L>) -> TensorView<const Planar<T>, L>;

}  // namespace tessera::tile
