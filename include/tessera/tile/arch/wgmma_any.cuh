// wgmma from shared memory for every pair of types, and for 16-bit operands that lie either way.
#pragma once

#include "tessera/tile/arch/mma_type.h"
#include "tessera/tile/arch/wgmma.cuh"

namespace tessera::tile::detail {

// The pieces of the instruction's name, which asm takes as constants.
template <MmaType A, MmaType B, bool a_along_depth, bool b_along_depth>
struct WgmmaName {
  using enum MmaType;
  static constexpr bool is_half = A == f16 || A == bf16, is_integer = A == s8 || A == u8;
  static constexpr char depth[] = {A == tf32 ? '8' : is_half ? '1' : '3', A == tf32 ? '\0' : is_half ? '6' : '2', '\0'};
  static constexpr char flags[] = {
      is_integer ? '\0' : ',',   '1', ',', '1', is_half ? ',' : '\0', a_along_depth ? '0' : '1', ',',
      b_along_depth ? '0' : '1', '\0'};
};

template <MmaType>
struct PtxName;
#define TESSERA_PTX_NAME(type)            \
  template <>                             \
  struct PtxName<MmaType::type> {         \
    static constexpr char text[] = #type; \
  };
TESSERA_PTX_NAME(tf32)
TESSERA_PTX_NAME(f16)
TESSERA_PTX_NAME(bf16)
TESSERA_PTX_NAME(e4m3)
TESSERA_PTX_NAME(e5m2)
TESSERA_PTX_NAME(s8)
TESSERA_PTX_NAME(u8)
#undef TESSERA_PTX_NAME

// d[64][width] = a[64][32 bytes] * b[width][32 bytes]^T + (accumulate ? d : 0).
template <int width, MmaType A, MmaType B, bool a_along_depth, bool b_along_depth, class Sum>
__device__ inline void wgmma_any(Sum* d, uint64_t a, uint64_t b, bool accumulate) {
  using Name = WgmmaName<A, B, a_along_depth, b_along_depth>;
  // clang-format off
#define TESSERA_WGMMA_ANY(Type, c, sum, n, count, i0, i1, i2, i3, i4, i5, i6)                                       \
  if constexpr (width == n && std::same_as<Sum, Type>)                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k%" #i3 sum    \
                 ".%" #i4 ".%" #i5 " {" TESSERA_R##count "}, %" #i0 ", %" #i1 ", p%" #i6 "; }"                      \
                 : TESSERA_D##count(c, 0)                                                                           \
                 : "l"(a), "l"(b), "r"(int{accumulate}), "C"(Name::depth), "C"(PtxName<A>::text),                   \
                   "C"(PtxName<B>::text), "C"(Name::flags));
#define TESSERA_WGMMA_WIDTH(...) \
  TESSERA_WGMMA_ANY(float, "+f", ".f32", __VA_ARGS__) TESSERA_WGMMA_ANY(int32_t, "+r", ".s32", __VA_ARGS__)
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
