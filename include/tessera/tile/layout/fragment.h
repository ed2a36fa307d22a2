// Which element of a wgmma result each thread of a warpgroup holds.
#pragma once

#include "tessera/tile/layout/layouts.h"

namespace tessera::tile::detail {

inline constexpr int warp_threads = 32;
inline constexpr int warpgroup_threads = 128;
inline constexpr int mma_rows = 64;
inline constexpr int mma_depth = 16;

// Registers come in fours, one four for every eight columns: two neighbours in one row, then the two that lie eight
// rows below them.
TESSERA_HOST_DEVICE constexpr Coord accumulator_coord(int thread, int index) {
  const int lane = thread % warp_threads;
  return {thread / warp_threads * 16 + lane / 4 + index / 2 % 2 * 8, index / 4 * 8 + lane % 4 * 2 + index % 2};
}

}  // namespace tessera::tile::detail
