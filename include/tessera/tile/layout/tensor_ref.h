// A pointer and a layout: a tensor that someone else owns.
#pragma once

#include "tessera/tile/layout/layouts.h"
#include "tessera/tile/types/element.h"

namespace tessera::tile {
namespace detail {

// A layout seen from another origin, where moving the pointer would not do.
template <class L>
struct Shifted {
  using Coordinate = CoordOf<L>;

  L whole{};
  Coordinate origin{};

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coordinate at) const { return whole(origin + at); }
  TESSERA_HOST_DEVICE constexpr Coordinate inverse(int64_t offset) const { return whole.inverse(offset) - origin; }
  TESSERA_HOST_DEVICE constexpr int64_t capacity(Coordinate extent) const { return whole.capacity(origin + extent); }
};

template <class L>
TESSERA_HOST_DEVICE constexpr Shifted<L> shift(L layout, CoordOf<L> origin) {
  return {layout, origin};
}

template <class L>
TESSERA_HOST_DEVICE constexpr Shifted<L> shift(Shifted<L> layout, CoordOf<L> origin) {
  return {layout.whole, layout.origin + origin};
}

// A tensor may gain const, and may trade its layout for one that it converts to.
template <class T, class L, class ToT, class ToL>
concept Widens = (std::is_same_v<ToT, T> || std::is_same_v<ToT, const T>) && std::is_convertible_v<L, ToL>;

}  // namespace detail

// Indexing gives a `T&`, or for packed and planar elements something that reads and assigns like one.
template <class T, Layout L>
struct TensorRef {
  PointerTo<T> data{};
  L layout{};

  TESSERA_HOST_DEVICE constexpr decltype(auto) operator[](CoordOf<L> at) const {
    return detail::element_at(data, layout(at));
  }

  template <class... Indices>
    requires(sizeof...(Indices) == CoordOf<L>::rank)
  TESSERA_HOST_DEVICE constexpr decltype(auto) operator()(Indices... indices) const {
    return (*this)[CoordOf<L>{static_cast<int32_t>(indices)...}];
  }

  TESSERA_HOST_DEVICE constexpr ValueOf<T> load(CoordOf<L> at) const { return (*this)[at]; }

  // The tensor whose first element is this one's `origin`. Its type is the same if the layout is linear and the
  // elements are whole bytes.
  TESSERA_HOST_DEVICE constexpr auto offset(CoordOf<L> origin) const {
    if constexpr (detail::LinearLayout<L> && element_bits<T> >= 8) {
      return TensorRef{detail::advance(data, layout(origin)), layout};
    } else {
      return TensorRef<T, decltype(detail::shift(layout, origin))>{data, detail::shift(layout, origin)};
    }
  }

  template <class ToT, class ToL>
    requires detail::Widens<T, L, ToT, ToL>
  TESSERA_HOST_DEVICE constexpr operator TensorRef<ToT, ToL>() const {
    return {data, layout};
  }
};

template <class T, class L>
TensorRef(T*, L) -> TensorRef<T, L>;
template <class T, class L>
TensorRef(PlanarPointer<T>, L) -> TensorRef<Planar<T>, L>;
template <class T, class L>
TensorRef(PlanarPointer<const T>, L) -> TensorRef<const Planar<T>, L>;

}  // namespace tessera::tile
