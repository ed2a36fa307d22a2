// Conversion between any two element types, with the same result on the host and the device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tessera/detail/narrow_bits.h"
#include "tessera/tile/types/complex.h"
#include "tessera/tile/types/sub_byte.h"

namespace tessera::tile {

template <class T>
inline constexpr bool is_integer = std::is_integral_v<T> || element_bits<T> < 8;

namespace detail {

template <class T>
struct FloatCodec {
  TESSERA_HOST_DEVICE static constexpr T narrow(float value) { return T(value); }
  TESSERA_HOST_DEVICE static constexpr float widen(T value) { return value; }
};

template <class T>
struct IntegerRange {
  static_assert(element_bits<T> <= 32 || std::is_signed_v<T>, "64-bit integer elements must be signed");
  static constexpr bool is_signed = static_cast<int64_t>(T(-1)) < 0;
  static constexpr int64_t max = static_cast<int64_t>(~uint64_t{0} >> (64 - element_bits<T> + is_signed));
  static constexpr int64_t min = is_signed ? -max - 1 : 0;
};

// Rounds to the neighbour whose last bit is set, so that a second rounding, to fewer bits, is as good as the only one.
TESSERA_HOST_DEVICE constexpr float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const uint32_t bits = narrow_bits::bits_of(nearest);
  if (!(nearest < value || nearest > value)) return nearest;
  return narrow_bits::float_of((bits - ((nearest > value) == (value > 0))) | 1);
}

template <class To, class Float>
TESSERA_HOST_DEVICE constexpr To round_to_integer(Float value) {
  using Range = IntegerRange<To>;
  using Whole = std::conditional_t<Range::max <= INT32_MAX, int32_t, int64_t>;
  if (value >= static_cast<Float>(Range::max)) return To(Range::max);
  if (value <= static_cast<Float>(Range::min)) return To(Range::min);
  if (!(value > static_cast<Float>(Range::min))) return To(0);
  const auto whole = static_cast<Whole>(value);
  const Float rest = value - static_cast<Float>(whole), half = 0.5;
  const bool odd = whole & 1;
  return To(whole + (rest > half || (rest == half && odd)) - (rest < -half || (rest == -half && odd)));
}

}  // namespace detail

// Rounds once, to nearest even. Integers and FP8 saturate; other floats overflow to infinity. NaN stays NaN, or becomes
// the integer 0. A real number becomes a complex one with no imaginary part.
template <class To, class From>
TESSERA_HOST_DEVICE constexpr To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (is_complex<To>) {
    using Part = decltype(To::real);
    if constexpr (is_complex<From>) {
      return {convert<Part>(value.real), convert<Part>(value.imag)};
    } else {
      return {convert<Part>(value), Part{}};
    }
  } else if constexpr (is_complex<From>) {
    static_assert(is_complex<To>, "a complex number has no conversion to a real one: take .real or .imag");
  } else if constexpr (!is_integer<From> && !std::is_floating_point_v<From>) {
    return convert<To>(detail::FloatCodec<From>::widen(value));
  } else if constexpr (std::is_floating_point_v<To>) {
    return static_cast<To>(value);
  } else if constexpr (is_integer<To> && is_integer<From>) {
    using Range = detail::IntegerRange<To>;
    const int64_t wide = value;  // NOLINT(bugprone-signed-char-misuse): int8_t is a number
    return To(wide < Range::min ? Range::min : wide > Range::max ? Range::max : wide);
  } else if constexpr (is_integer<To>) {
    return detail::round_to_integer<To>(value);
  } else if constexpr (std::is_same_v<From, float> || element_bits<From> <= 16) {
    return detail::FloatCodec<To>::narrow(static_cast<float>(value));
  } else {
    return detail::FloatCodec<To>::narrow(detail::round_to_odd(static_cast<double>(value)));
  }
}

}  // namespace tessera::tile
