// The hash behind every seeded value, in the engine and in `tile`.
#pragma once

#include <cstdint>

#include "tessera/detail/portable.h"

namespace tessera {

// The SplitMix64 step: a bijection in which every input bit reaches every output bit.
TESSERA_HOST_DEVICE constexpr uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace tessera
