// One warp's product of tiles in registers, for work that is too small or too scattered for wgmma.
#pragma once

#include "tessera/tile/arch/numeric.cuh"

namespace tessera::tile::detail {

// sums[16, 8] += left[16, 16] * right[8, 16]^T. With g = lane / 4 and c = lane % 4, a lane holds the depths 2c, 2c + 1
// (x) and 2c + 8, 2c + 9 (y) of left's rows g and g + 8 and of right's row g, and columns 2c and 2c + 1 of the sums'
// rows g (x, y) and g + 8 (z, w).
template <Half T>
__device__ inline void warp_mma(float4& sums, uint2 upper, uint2 lower, uint2 right) {
#define TESSERA_WARP_MMA(type)                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)               \
               : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y))
  if constexpr (std::same_as<T, bf16>) {
    TESSERA_WARP_MMA("bf16");
  } else {
    TESSERA_WARP_MMA("f16");
  }
#undef TESSERA_WARP_MMA
}

}  // namespace tessera::tile::detail
