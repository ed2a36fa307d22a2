// Complex numbers, stored as pairs or as two planes.
#pragma once

#include <type_traits>

#include "tessera/detail/portable.h"

namespace tessera::tile {

// Laid out as std::complex and cuComplex are.
template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real;
  T imag;

  TESSERA_HOST_DEVICE friend constexpr bool operator==(Complex a, Complex b) {
    return a.real == b.real && a.imag == b.imag;
  }

  TESSERA_HOST_DEVICE friend constexpr Complex operator-(Complex a) { return {-a.real, -a.imag}; }

  TESSERA_HOST_DEVICE friend constexpr Complex operator+(Complex a, Complex b) {
    return {a.real + b.real, a.imag + b.imag};
  }

  TESSERA_HOST_DEVICE friend constexpr Complex operator-(Complex a, Complex b) {
    return {a.real - b.real, a.imag - b.imag};
  }

  TESSERA_HOST_DEVICE friend constexpr Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }

  TESSERA_HOST_DEVICE friend constexpr Complex operator*(T a, Complex b) { return {a * b.real, a * b.imag}; }
  TESSERA_HOST_DEVICE friend constexpr Complex operator*(Complex a, T b) { return b * a; }

  // Smith's method: no intermediate is a square, which could overflow.
  TESSERA_HOST_DEVICE friend constexpr Complex operator/(Complex a, Complex b) {
    if ((b.real < T{} ? -b.real : b.real) < (b.imag < T{} ? -b.imag : b.imag)) {
      a = {a.imag, -a.real};
      b = {b.imag, -b.real};
    }
    const T ratio = b.imag / b.real, scale = b.real + b.imag * ratio;
    return {(a.real + a.imag * ratio) / scale, (a.imag - a.real * ratio) / scale};
  }

  TESSERA_HOST_DEVICE constexpr Complex& operator+=(Complex b) { return *this = *this + b; }
  TESSERA_HOST_DEVICE constexpr Complex& operator-=(Complex b) { return *this = *this - b; }
  TESSERA_HOST_DEVICE constexpr Complex& operator*=(Complex b) { return *this = *this * b; }
  TESSERA_HOST_DEVICE constexpr Complex& operator/=(Complex b) { return *this = *this / b; }
};

template <class T>
inline constexpr bool is_complex = false;
template <class T>
inline constexpr bool is_complex<Complex<T>> = true;

// A real number is its own conjugate.
template <class T>
TESSERA_HOST_DEVICE constexpr T conjugate(T value) {
  if constexpr (is_complex<T>) value.imag = -value.imag;
  return value;
}

// The element type of a tensor of Complex<T> whose real and imaginary parts lie in two arrays with one layout.
template <class T>
struct Planar {};

// The `data` of such a tensor.
template <class T>
struct PlanarPointer {
  T* real = nullptr;
  T* imag = nullptr;

  template <class U>
    requires std::is_same_v<U, const T>
  TESSERA_HOST_DEVICE constexpr operator PlanarPointer<U>() const {
    return {real, imag};
  }
};

namespace detail {

template <class T>
struct PlanarRef {
  T& real;
  T& imag;

  TESSERA_HOST_DEVICE constexpr operator Complex<T>() const { return {real, imag}; }

  TESSERA_HOST_DEVICE constexpr const PlanarRef& operator=(Complex<T> value) const {
    real = value.real;
    imag = value.imag;
    return *this;
  }

  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): copies the element, not the reference
  TESSERA_HOST_DEVICE constexpr const PlanarRef& operator=(const PlanarRef& other) const {
    return *this = Complex<T>{other.real, other.imag};
  }
};

}  // namespace detail
}  // namespace tessera::tile
