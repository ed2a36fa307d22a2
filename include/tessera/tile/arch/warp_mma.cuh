// One warp's matrix instructions, for tiles too small for wgmma, and the widening of 8-bit operands for them.
#pragma once

#include <cstdint>

#include "tessera/tile/arch/numeric.cuh"
#include "tessera/tile/arch/sync.cuh"

namespace tessera::tile::detail {

// d[16][8] += a[16][16] * b[16][8]. `d` and `a` are four registers each, laid out as a warp's part of wgmma's.
// Lane l holds column l / 4 of b: rows 2 * (l % 4) and the next in `b0`, and those eight further down in `b1`.
template <Half T = fp16>
__device__ inline void warp_product(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define TESSERA_WARP_PRODUCT(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::same_as<T, bf16>) {
    TESSERA_WARP_PRODUCT("bf16");
  } else {
    TESSERA_WARP_PRODUCT("f16");
  }
#undef TESSERA_WARP_PRODUCT
}

// Loads four 8x8 matrices of 16-bit units. Lane 8i + j gives the address of row j of matrix i, and lane l receives
// units 2 * (l % 4) and the next of row l / 4 of each.
__device__ inline void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline uint2 fp8_to_fp16(uint32_t four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// Of the bytes with these two indices, each of which holds its number plus 128. Under the exponent of 1,024, a byte
// counts in ones.
__device__ inline uint32_t biased_int8_pair_to_fp16(uint32_t bytes, uint32_t first, uint32_t second) {
  uint32_t pair;
  asm("sub.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(__byte_perm(bytes, 0x64, 0x4040 | second << 8 | first)), "r"(0x64806480));
  return pair;
}

}  // namespace tessera::tile::detail
