// wgmma from shared memory for every pair of types, and for 16-bit operands that lie either way.
#pragma once

#include "tessera/tile/arch/mma_type.h"
#include "tessera/tile/arch/wgmma.cuh"

namespace tessera::tile::detail {

// A piece of an instruction, in the form that asm takes as a constant.
template <char... letters>
struct PtxText {
  static constexpr char text[] = {letters..., '\0'};
};

template <MmaType>
struct PtxName;
#define TESSERA_PTX_NAME(type, k)                       \
  template <>                                           \
  struct PtxName<MmaType::type> {                       \
    static constexpr char text[] = #type, depth[] = #k; \
  };
TESSERA_PTX_NAME(tf32, 8)
TESSERA_PTX_NAME(f16, 16)
TESSERA_PTX_NAME(bf16, 16)
TESSERA_PTX_NAME(e4m3, 32)
TESSERA_PTX_NAME(e5m2, 32)
TESSERA_PTX_NAME(s8, 32)
TESSERA_PTX_NAME(u8, 32)
#undef TESSERA_PTX_NAME

// d[64][width] = a[64][32 bytes] * b[width][32 bytes]^T + (accumulate ? d : 0).
template <int width, MmaType A, MmaType B, bool a_along_depth, bool b_along_depth, class Sum>
__device__ inline void wgmma_any(Sum* d, uint64_t a, uint64_t b, bool accumulate) {
  // Only 16-bit types say whether they are transposed.
  using Turns =
      std::conditional_t<A == MmaType::f16 || A == MmaType::bf16,
                         PtxText<',', a_along_depth ? '0' : '1', ',', b_along_depth ? '0' : '1'>, PtxText<' '>>;
  // clang-format off
#define TESSERA_WGMMA_ANY(Type, c, sum, signs, n, count, i0, i1, i2, i3, i4, i5, i6)                                       \
  if constexpr (width == n && std::same_as<Sum, Type>)                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k%" #i3 sum    \
                 ".%" #i4 ".%" #i5 " {" TESSERA_R##count "}, %" #i0 ", %" #i1 ", p" signs "%" #i6 "; }"                      \
                 : TESSERA_D##count(c, 0)                                                                           \
                 : "l"(a), "l"(b), "r"(int{accumulate}), "C"(PtxName<A>::depth), "C"(PtxName<A>::text),                   \
                   "C"(PtxName<B>::text), "C"(Turns::text));
#define TESSERA_WGMMA_WIDTH(...) \
  TESSERA_WGMMA_ANY(float, "+f", ".f32", ", 1, 1", __VA_ARGS__) \
  TESSERA_WGMMA_ANY(int32_t, "+r", ".s32", "", __VA_ARGS__)
  TESSERA_WGMMA_WIDTH(64, 32, 32, 33, 34, 35, 36, 37, 38)
  TESSERA_WGMMA_WIDTH(128, 64, 64, 65, 66, 67, 68, 69, 70)
  TESSERA_WGMMA_WIDTH(256, 128, 128, 129, 130, 131, 132, 133, 134)
  // clang-format on
#undef TESSERA_WGMMA_WIDTH
#undef TESSERA_WGMMA_ANY
}

// Stores four 8x8 matrices of 16-bit units. Lane 8i + j gives the address of row j of matrix i.
__device__ inline void store_matrices(void* row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

}  // namespace tessera::tile::detail
