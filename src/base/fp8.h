// The 8-bit float E4M3: no infinities, one NaN of each sign, and 448 at most.
#pragma once

#include <bit>
#include <cstdint>

namespace tessera {

inline constexpr float max_fp8 = 448;

constexpr float decode_fp8(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7fu;
  const float value = magnitude == 0x7f ? std::bit_cast<float>(0x7fc00000u)
                      : magnitude < 8   ? static_cast<float>(magnitude) * 0x1p-9f
                                        : std::bit_cast<float>((magnitude + (120 << 3)) << 20);
  return bits >= 0x80 ? -value : value;
}

// Rounds to nearest even, and saturates.
constexpr uint8_t encode_fp8(float value) {
  const auto sign = static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 24 & 0x80);
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  if (bits > 0x7f800000) return 0x7f;
  const auto magnitude = std::bit_cast<float>(bits);
  if (magnitude >= max_fp8) return sign | 0x7e;
  // The last bit of 2^14 is worth a subnormal's, so the addition does the rounding.
  if (magnitude < 0x1p-6f) return sign | static_cast<uint8_t>(std::bit_cast<uint32_t>(magnitude + 0x1p14f));
  return sign | static_cast<uint8_t>(((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

}  // namespace tessera
