// The bit patterns of FP8 and TF32, to and from fp32: the one definition that the engine and `tile` share.
#pragma once

#include <cstdint>

#include "tessera/detail/portable.h"

namespace tessera::narrow_bits {

// std::bit_cast is a host function unless nvcc is given --expt-relaxed-constexpr.
TESSERA_HOST_DEVICE constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
TESSERA_HOST_DEVICE constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// E4M3 has no infinities and one NaN of each sign. E5M2 follows IEEE 754.
template <int mantissa_bits>
struct Float8 {
  static constexpr int shift = 23 - mantissa_bits;
  static constexpr uint32_t rebias = mantissa_bits == 3 ? 127 - 7 : 127 - 15;
  static constexpr uint32_t max_code = mantissa_bits == 3 ? 0x7e : 0x7b;
  static constexpr float min_subnormal = mantissa_bits == 3 ? 0x1p-9f : 0x1p-16f;

  TESSERA_HOST_DEVICE static constexpr float decode(uint8_t bits) {
    const uint32_t code = bits & 0x7fu;
    const float value = code > max_code              ? float_of(code == 0x7c ? 0x7f800000 : 0x7fc00000)
                        : code < 1u << mantissa_bits ? static_cast<float>(code) * min_subnormal
                                                     : float_of((code << shift) + (rebias << 23));
    return bits >= 0x80 ? -value : value;
  }

  // Rounds to nearest even, and saturates, infinities too.
  TESSERA_HOST_DEVICE static constexpr uint8_t encode(float value) {
    const uint32_t sign = bits_of(value) >> 24 & 0x80, bits = bits_of(value) & 0x7fffffff;
    if (bits > 0x7f800000) return 0x7f;
    if (bits >= (max_code << shift) + (rebias << 23)) return static_cast<uint8_t>(sign | max_code);
    // The addend's last bit is worth a subnormal's, so the addition does the rounding.
    if (bits < (rebias + 1) << 23)
      return static_cast<uint8_t>(sign | bits_of(float_of(bits) + min_subnormal * 0x1p23f));
    const uint32_t rounded = bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1);
    return static_cast<uint8_t>(sign | (rounded - (rebias << 23)) >> shift);
  }
};

using E4M3 = Float8<3>;
using E5M2 = Float8<2>;

// An fp32 whose low 13 bits are zero. Decoding ignores them, as the tensor cores do.
struct Tf32 {
  TESSERA_HOST_DEVICE static constexpr float decode(uint32_t bits) { return float_of(bits & 0xffffe000); }

  // Rounds to nearest even.
  TESSERA_HOST_DEVICE static constexpr uint32_t encode(float value) {
    const uint32_t bits = bits_of(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
  }
};

}  // namespace tessera::narrow_bits
