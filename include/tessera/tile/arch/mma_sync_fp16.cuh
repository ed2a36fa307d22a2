// Two more forms of mma_sync(), both through fp16: sums in fp16, and FP8 where mma.sync lacks it or, on Hopper,
// emulates it.
#pragma once

#include "tessera/tile/arch/mma_sync.cuh"

namespace tessera::tile::detail {

// `d` is two pairs of fp16.
__device__ inline void mma_sync_half_sums(uint32_t* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Bytes 1 and 3, exactly. E5M2 is the top half of an fp16. E4M3, moved under fp16's exponent, is 256 times too small;
// its NaN is the one code that carries into the sign when raised by one, and that carry completes fp16's exponent.
template <MmaType type>
__device__ inline uint32_t odd_fp8_to_fp16(uint32_t four) {
  if constexpr (type == MmaType::e5m2) {
    return four & 0xff00ff00;
  } else {
    const uint32_t codes = four & 0x7f007f00;
    uint32_t pair = (four & 0x80008000) | (codes | ((codes + 0x01000100) & 0x80008000)) >> 1;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
    return pair;
  }
}

// The depth is taken in another order, the same in both operands.
template <MmaType A, MmaType B>
__device__ inline void mma_sync_widened(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
#pragma unroll
  for (int shift = 0; shift <= 8; shift += 8) {
    uint32_t wide[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) wide[i] = odd_fp8_to_fp16<A>(a[i] << shift);
    mma_sync<MmaType::f16>(d, wide, odd_fp8_to_fp16<B>(b0 << shift), odd_fp8_to_fp16<B>(b1 << shift));
  }
}

}  // namespace tessera::tile::detail
