// tile's element types and conversions, against their definitions in fp64 and against std::complex.
#include <gtest/gtest.h>

#include <cmath>
#include <complex>

#include "tessera/tile/types/convert.h"
#include "tessera/tile/types/narrow_float.h"
#include "tessera/tile/types/packed_array.h"

namespace tessera::tile {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

// Walks over the non-negative finite values, and tries the points just below, at and just above each midpoint.
template <class T>
void expect_nearest_even(int exponent_bits, int mantissa_bits, uint32_t last_code) {
  const int bias = (1 << (exponent_bits - 1)) - 1, shift = element_bits<T> - 1 - exponent_bits - mantissa_bits;
  const auto value_of = [&](uint32_t code) {
    const int exponent = static_cast<int>(code >> mantissa_bits), unit = 1 << mantissa_bits;
    return std::ldexp(code % unit + (exponent > 0 ? unit : 0), std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (uint32_t code = 0; code < last_code; ++code) {
    const double low = value_of(code), high = value_of(code + 1), middle = (low + high) / 2;
    ASSERT_EQ(convert<double>(T::from_bits(code << shift)), low);
    ASSERT_EQ(convert<double>(convert<T>(std::nextafter(middle, 0))), low);
    ASSERT_EQ(convert<double>(convert<T>(-middle)), code % 2 == 0 ? -low : -high);
    ASSERT_EQ(convert<double>(convert<T>(-std::nextafter(middle, infinity))), -high);
  }
  using Limits = std::numeric_limits<T>;
  EXPECT_EQ(Limits::max(), value_of(last_code));
  EXPECT_EQ(Limits::lowest(), -value_of(last_code));
  EXPECT_EQ(Limits::denorm_min(), value_of(1));
  EXPECT_EQ(Limits::min(), std::ldexp(1, Limits::min_exponent - 1));
  EXPECT_EQ(Limits::epsilon(), std::ldexp(1, -mantissa_bits));
  EXPECT_EQ(Limits::max_exponent, std::ilogb(value_of(last_code)) + 1);
  EXPECT_EQ(Limits::max_exponent10, std::floor(std::log10(value_of(last_code))));
  EXPECT_EQ(Limits::min_exponent10, std::ceil(std::log10(value_of(1 << mantissa_bits))));
  EXPECT_EQ(Limits::infinity() == infinity, Limits::has_infinity);
  EXPECT_TRUE(std::isnan(convert<float>(Limits::quiet_NaN())) && std::isnan(convert<float>(convert<T>(NAN))));
}

TEST(NarrowFloat, RoundsOnceToNearestEvenAndKnowsItsLimits) {
  expect_nearest_even<fp8_e4m3>(4, 3, 0x7e);
  expect_nearest_even<fp8_e5m2>(5, 2, 0x7b);
  expect_nearest_even<tf32>(8, 10, (255 << 10) - 1);
}

TEST(NarrowFloat, Fp8SaturatesAndTf32Overflows) {
  for (const double large : {1e5, 1e300, infinity}) {
    EXPECT_EQ(convert<fp8_e4m3>(large), 448);
    EXPECT_EQ(convert<fp8_e5m2>(-large), -57344);
  }
  EXPECT_EQ(convert<tf32>(std::numeric_limits<float>::max()), infinity);
  EXPECT_EQ(convert<fp8_e4m3>(-0.0).bits, 0x80);
}

TEST(NarrowFloat, ArithmeticRoundsToTheType) {
  fp8_e4m3 x(16);
  static_assert(std::is_same_v<decltype(x + x), fp8_e4m3> && std::is_same_v<decltype(x + 1.f), float>);
  EXPECT_EQ(x + fp8_e4m3(3), 20);
  EXPECT_EQ(x / fp8_e4m3(3), 5.5);
  EXPECT_EQ(-x - x, -32);
  EXPECT_LT(-x, x);
  EXPECT_EQ(x *= fp8_e4m3(64), 448);
  EXPECT_EQ(tf32(2048) + tf32(1), 2048);
}

template <class T>
void expect_rounding_and_saturation(double low, double high) {
  for (const double centre : {low, 0.0, high}) {
    for (int quarter = -12; quarter <= 12; ++quarter) {
      const double value = centre + quarter / 4.0;
      const auto expected = [&](double x) { return std::fmin(std::fmax(std::rint(x), low), high); };
      ASSERT_EQ(convert<double>(convert<T>(value)), expected(value)) << value;
      ASSERT_EQ(convert<double>(convert<T>(static_cast<float>(value))), expected(static_cast<float>(value))) << value;
      ASSERT_EQ(convert<double>(convert<T>(std::llrint(value))), expected(value)) << value;
    }
  }
  EXPECT_EQ(convert<double>(convert<T>(NAN)), 0);
  EXPECT_EQ(convert<double>(convert<T>(-infinity)), low);
}

TEST(Integer, ConversionsRoundToNearestEvenAndSaturate) {
  expect_rounding_and_saturation<uint1_t>(0, 1);
  expect_rounding_and_saturation<int4_t>(-8, 7);
  expect_rounding_and_saturation<uint4_t>(0, 15);
  expect_rounding_and_saturation<int8_t>(-128, 127);
  expect_rounding_and_saturation<uint8_t>(0, 255);
  expect_rounding_and_saturation<int32_t>(INT32_MIN, INT32_MAX);
}

TEST(Complex, ArithmeticMatchesTheStandardLibrary) {
  const auto wide = [](Complex<float> z) { return std::complex<double>(z.real, z.imag); };
  const Complex<float> a{1.5, -2};
  for (const Complex<float> b : {Complex<float>{3, 0.25}, {-0.5, 7}, {1e30f, -3e30f}}) {
    EXPECT_LT(std::abs(wide(a + b) / (wide(a) + wide(b)) - 1.0), 1e-6);
    EXPECT_LT(std::abs(wide(a - b) / (wide(a) - wide(b)) - 1.0), 1e-6);
    EXPECT_LT(std::abs(wide(a * conjugate(b)) / (wide(a) * std::conj(wide(b))) - 1.0), 1e-6);
    EXPECT_LT(std::abs(wide(a / b) / (wide(a) / wide(b)) - 1.0), 1e-6);
  }
  EXPECT_EQ(convert<Complex<int8_t>>(a), (Complex<int8_t>{2, -2}));
}

TEST(PackedArray, PutsTheFirstElementInTheLowestBits) {
  static_assert(sizeof(PackedArray<int4_t, 32>) == 16 && alignof(PackedArray<int4_t, 32>) == 16);
  static_assert(sizeof(PackedArray<uint1_t, 9>) == 2 && alignof(PackedArray<float, 3>) == 4);
  PackedArray<int4_t, 4> nibbles{};
  for (int i = 0; i < 4; ++i) nibbles.set(i, int4_t(7));
  nibbles.set(1, int4_t(-8));
  EXPECT_EQ(__builtin_bit_cast(uint16_t, nibbles), 0x7787);
  EXPECT_EQ(nibbles[1], -8);
  PackedArray<uint1_t, 16> bits{};
  bits.set(9, uint1_t(1));
  EXPECT_EQ(__builtin_bit_cast(uint16_t, bits), 0x200);
}

}  // namespace
}  // namespace tessera::tile
