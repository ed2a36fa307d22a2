// mma.sync for every type. Each instruction here is d[16][8] += a[16][32 bytes] * b[8][32 bytes]^T, so that all types
// share one arrangement of bytes in registers, which load_matrices() delivers:
//   a[0], a[1]: bytes 4 * (lane % 4) on of rows lane / 4 and lane / 4 + 8;  a[2], a[3]: the same, 16 bytes further
//   b0, b1:     those bytes of row lane / 4, and those 16 further
//   d:          as accumulator_coord() says
#pragma once

#include <cstdint>

#include "tessera/tile/arch/mma_type.h"

namespace tessera::tile::detail {

// The sums are float, or int32_t that wrap. FP8 needs sm_89.
template <MmaType A, MmaType B = A, class Sum>
__device__ inline void mma_sync(Sum* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  using enum MmaType;
#define TESSERA_MMA_SYNC(a_type, b_type, constraint, shape)                                               \
  if constexpr (A == a_type && B == b_type)                                                               \
    asm("mma.sync.aligned.m16n8" shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                  \
  else
#define TESSERA_MMA_SYNC_PAIRS(x, y, constraint, depth, sum)                 \
  TESSERA_MMA_SYNC(x, x, constraint, depth ".row.col" sum "." #x "." #x sum) \
  TESSERA_MMA_SYNC(x, y, constraint, depth ".row.col" sum "." #x "." #y sum) \
  TESSERA_MMA_SYNC(y, x, constraint, depth ".row.col" sum "." #y "." #x sum) \
  TESSERA_MMA_SYNC(y, y, constraint, depth ".row.col" sum "." #y "." #y sum)
  // clang-format off
  TESSERA_MMA_SYNC(f16, f16, "+f", "k16.row.col.f32.f16.f16.f32")
  TESSERA_MMA_SYNC(bf16, bf16, "+f", "k16.row.col.f32.bf16.bf16.f32")
  TESSERA_MMA_SYNC(tf32, tf32, "+f", "k8.row.col.f32.tf32.tf32.f32")
  TESSERA_MMA_SYNC_PAIRS(e4m3, e5m2, "+f", "k32", ".f32")
  TESSERA_MMA_SYNC_PAIRS(s8, u8, "+r", "k32", ".s32")
  TESSERA_MMA_SYNC_PAIRS(s4, u4, "+r", "k64", ".s32")
  TESSERA_MMA_SYNC(b1_and, b1_and, "+r", "k256.row.col.s32.b1.b1.s32.and.popc")
  TESSERA_MMA_SYNC(b1_xor, b1_xor, "+r", "k256.row.col.s32.b1.b1.s32.xor.popc")
  static_assert(sizeof(Sum) == 0, "no mma.sync multiplies these two types");
  // clang-format on
#undef TESSERA_MMA_SYNC_PAIRS
#undef TESSERA_MMA_SYNC
}

// For fp64, a lane holds element lane % 4 of each of its rows. Before Hopper the instruction has eight rows.
__device__ inline void mma_sync(double* d, double a_low, double a_high, double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a_low), "d"(a_high), "d"(b));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[2 * half]), "+d"(d[2 * half + 1])
        : "d"(half == 0 ? a_low : a_high), "d"(b));
  }
#endif
}

}  // namespace tessera::tile::detail
