// Counter-based random numbers: a value depends only on its key, so it is the same in any batch and on any back end.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "tessera/detail/scramble.h"

namespace tessera {

TESSERA_HOST_DEVICE constexpr uint64_t random_bits(uint64_t seed, uint32_t stream, uint32_t counter) {
  return scramble(scramble(seed) ^ scramble(uint64_t{stream} << 32 | counter));
}

// Uniform in [0, 1).
TESSERA_HOST_DEVICE constexpr float random_unit(uint64_t seed, uint32_t stream, uint32_t counter) {
  return static_cast<float>(random_bits(seed, stream, counter) >> 40) * 0x1p-24f;
}

// One element of a seeded weight: uniform, with mean 0 and the given standard deviation.
TESSERA_HOST_DEVICE constexpr float random_weight(uint64_t seed, uint32_t row, uint32_t column, float deviation) {
  constexpr float sqrt_12 = 3.4641016f;
  return (random_unit(seed, row, column) - 0.5f) * sqrt_12 * deviation;
}

}  // namespace tessera
