// A counter in global memory, by which warps of different blocks take turns.
#pragma once

#include <cstdint>

namespace tessera::tile::detail {

// Afterwards the warp sees what earlier turns wrote.
__device__ inline void wait_for_turn(const int32_t* counter, int32_t turn) {
  for (int32_t now = -1; now != turn;) {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
  }
}

// By whole warps.
__device__ inline void end_turn(int32_t* counter, int32_t turn) {
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter), "r"(turn + 1) : "memory");
}

}  // namespace tessera::tile::detail
