// TF32 and the two FP8 types, with arithmetic and std::numeric_limits on the host and the device.
#pragma once

#include <cstdint>
#include <limits>

#include "tessera/detail/narrow_bits.h"

namespace tessera::tile {
namespace detail {

// Each operation is done in fp32 and rounded once more, which at these widths gives the correctly rounded result.
// Comparisons, and arithmetic with other types, go through the conversion to float.
template <class Format>
struct NarrowFloat {
  using Bits = decltype(Format::encode(0));

  Bits bits;

  NarrowFloat() = default;
  TESSERA_HOST_DEVICE constexpr explicit NarrowFloat(float value) : bits(Format::encode(value)) {}
  TESSERA_HOST_DEVICE constexpr operator float() const { return Format::decode(bits); }

  TESSERA_HOST_DEVICE static constexpr NarrowFloat from_bits(Bits pattern) {
    return __builtin_bit_cast(NarrowFloat, pattern);
  }

  TESSERA_HOST_DEVICE constexpr NarrowFloat operator-() const { return from_bits(bits ^ 1u << (8 * sizeof(Bits) - 1)); }
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is an operator
#define TESSERA_OPERATOR(op)                                                                   \
  TESSERA_HOST_DEVICE friend constexpr NarrowFloat operator op(NarrowFloat a, NarrowFloat b) { \
    return NarrowFloat(static_cast<float>(a) op static_cast<float>(b));                        \
  }                                                                                            \
  TESSERA_HOST_DEVICE constexpr NarrowFloat& operator op##=(NarrowFloat b) { return *this = *this op b; }
  TESSERA_OPERATOR(+)
  TESSERA_OPERATOR(-)
  TESSERA_OPERATOR(*)
  TESSERA_OPERATOR(/)
#undef TESSERA_OPERATOR  // NOLINTEND(bugprone-macro-parentheses)
};

// The limits of a float whose sign, exponent and mantissa fill `Bits` from the top.
template <class T, class Bits, int exponent_bits, int mantissa_bits, bool infinite = true>
class NarrowLimits {
  static constexpr int bias = (1 << (exponent_bits - 1)) - 1;
  static constexpr uint32_t unit = 1u << mantissa_bits, sign = unit << exponent_bits;
  static constexpr uint32_t max_code = infinite ? sign - unit - 1 : sign - 2;

  TESSERA_HOST_DEVICE static constexpr T of(uint32_t code) {
    return __builtin_bit_cast(T, static_cast<Bits>(code << (8 * sizeof(Bits) - 1 - exponent_bits - mantissa_bits)));
  }

 public:
  static constexpr bool is_specialized = true, is_signed = true, is_integer = false, is_exact = false;
  static constexpr bool has_infinity = infinite, has_quiet_NaN = true, has_signaling_NaN = infinite;
  static constexpr bool is_iec559 = false, is_bounded = true, is_modulo = false;
  static constexpr bool has_denorm_loss = false, traps = false, tinyness_before = false;
  static constexpr std::float_denorm_style has_denorm = std::denorm_present;
  static constexpr std::float_round_style round_style = std::round_to_nearest;
  static constexpr int radix = 2, digits = mantissa_bits + 1;
  static constexpr int min_exponent = 2 - bias, max_exponent = infinite ? bias + 1 : bias + 2;
  // log10(2) is 0.301.
  static constexpr int digits10 = mantissa_bits * 301 / 1000, max_digits10 = digits * 301 / 1000 + 2;
  static constexpr int min_exponent10 = (min_exponent - 1) * 301 / 1000, max_exponent10 = max_exponent * 301 / 1000;

  TESSERA_HOST_DEVICE static constexpr T min() noexcept { return of(unit); }
  TESSERA_HOST_DEVICE static constexpr T max() noexcept { return of(max_code); }
  TESSERA_HOST_DEVICE static constexpr T lowest() noexcept { return of(sign | max_code); }
  TESSERA_HOST_DEVICE static constexpr T epsilon() noexcept { return of((bias - mantissa_bits) * unit); }
  TESSERA_HOST_DEVICE static constexpr T round_error() noexcept { return of((bias - 1) * unit); }
  TESSERA_HOST_DEVICE static constexpr T denorm_min() noexcept { return of(1); }
  TESSERA_HOST_DEVICE static constexpr T infinity() noexcept { return of(infinite ? sign - unit : 0); }
  TESSERA_HOST_DEVICE static constexpr T quiet_NaN() noexcept { return of(sign - 1); }
  TESSERA_HOST_DEVICE static constexpr T signaling_NaN() noexcept { return of(infinite ? sign - unit + 1 : 0); }
};

}  // namespace detail

using tf32 = detail::NarrowFloat<narrow_bits::Tf32>;
using fp8_e4m3 = detail::NarrowFloat<narrow_bits::E4M3>;
using fp8_e5m2 = detail::NarrowFloat<narrow_bits::E5M2>;

}  // namespace tessera::tile

template <>
class std::numeric_limits<tessera::tile::tf32>
    : public tessera::tile::detail::NarrowLimits<tessera::tile::tf32, uint32_t, 8, 10> {};
template <>
class std::numeric_limits<tessera::tile::fp8_e4m3>
    : public tessera::tile::detail::NarrowLimits<tessera::tile::fp8_e4m3, uint8_t, 4, 3, false> {};
template <>
class std::numeric_limits<tessera::tile::fp8_e5m2>
    : public tessera::tile::detail::NarrowLimits<tessera::tile::fp8_e5m2, uint8_t, 5, 2> {};
