// How elements are addressed: plain ones by pointer, packed and planar ones through proxies.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tessera/tile/types/complex.h"
#include "tessera/tile/types/sub_byte.h"

namespace tessera::tile {
namespace detail {

template <class T>
struct Element {
  using Value = std::remove_cv_t<T>;
  using Stored = T;
  using Pointer = T*;
};

template <class T>
struct Element<Planar<T>> {
  using Value = Complex<T>;
  using Stored = T;
  using Pointer = PlanarPointer<T>;
};

template <class T>
struct Element<const Planar<T>> {
  using Value = Complex<T>;
  using Stored = const T;
  using Pointer = PlanarPointer<const T>;
};

template <class T>
inline constexpr bool is_planar = !std::is_pointer_v<typename Element<T>::Pointer>;

template <class T>
TESSERA_HOST_DEVICE constexpr decltype(auto) element_at(T* data, int64_t offset) {
  if constexpr (element_bits<T> >= 8) {
    return data[offset];
  } else {
    const int64_t bit = offset * element_bits<T>;
    if constexpr (std::is_const_v<T>) {
      return std::remove_const_t<T>(data[bit >> 3].bits >> (bit & 7));
    } else {
      return SubByteRef<T>{data + (bit >> 3), static_cast<int>(bit & 7)};
    }
  }
}

template <class T>
TESSERA_HOST_DEVICE constexpr auto element_at(PlanarPointer<T> data, int64_t offset) {
  if constexpr (std::is_const_v<T>) {
    return Complex<std::remove_const_t<T>>{data.real[offset], data.imag[offset]};
  } else {
    return PlanarRef<T>{data.real[offset], data.imag[offset]};
  }
}

// For packed elements, `offset` must be a whole number of bytes.
template <class T>
TESSERA_HOST_DEVICE constexpr T* advance(T* data, int64_t offset) {
  return data + (element_bits<T> >= 8 ? offset : offset * element_bits<T> / 8);
}

template <class T>
TESSERA_HOST_DEVICE constexpr PlanarPointer<T> advance(PlanarPointer<T> data, int64_t offset) {
  return {data.real + offset, data.imag + offset};
}

}  // namespace detail

// What reading an element of type T gives: T without const, or Complex<U> for Planar<U>.
template <class T>
using ValueOf = typename detail::Element<T>::Value;

// T*, or PlanarPointer<U> for Planar<U>.
template <class T>
using PointerTo = typename detail::Element<T>::Pointer;

}  // namespace tessera::tile
