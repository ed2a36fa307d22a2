// The 8-bit float E4M3: no infinities, one NaN of each sign, and 448 at most.
#pragma once

#include <cstdint>

#include "tessera/detail/narrow_bits.h"

namespace tessera {

inline constexpr float max_fp8 = 448;

constexpr float decode_fp8(uint8_t bits) { return narrow_bits::E4M3::decode(bits); }

// Rounds to nearest even, and saturates.
constexpr uint8_t encode_fp8(float value) { return narrow_bits::E4M3::encode(value); }

}  // namespace tessera
