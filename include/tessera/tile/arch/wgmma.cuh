// Warpgroup matrix instructions. PTX names every accumulator register, so each width is spelled out by a macro.
#pragma once

#include <cstdint>

#include "tessera/tile/arch/numeric.cuh"
#include "tessera/tile/arch/sync.cuh"

namespace tessera::tile::detail {

// Describes 128-byte-swizzled panels in shared memory, whose groups of eight rows lie 1,024 bytes apart. The swizzle
// that a tensor map calls 3 is 1 here. `panel_stride_bytes` matters only to a transposed operand.
__device__ inline uint64_t matrix_descriptor(const void* start, uint32_t panel_stride_bytes = 16) {
  constexpr uint64_t high = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
  return high | (panel_stride_bytes / 16) << 16 | (shared_address(start) & 0x3ffff) / 16;
}

__device__ inline uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + bytes / 16);
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Keeps the compiler from moving uses of these registers across the neighbouring begin or wait.
// Loops over registers are indexed throughout: nvcc does not always unroll a range-for, and then spills the array.
template <int count>
__device__ inline void pin(float (&values)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int count>
__device__ inline void pin(uint32_t (&values)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

template <int count>
__device__ inline void pin(int32_t (&values)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// d[64][width] = a[64][32 bytes] * b + (accumulate ? d : 0). `from_shared` and `from_registers_transposed` take b as
// [width][32 bytes]; `from_registers` takes it as [16][width], which only 16-bit types allow.
template <class T, int width>
struct Wgmma;

// clang-format off
#define TESSERA_D4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define TESSERA_D8(c, i) TESSERA_D4(c, i), TESSERA_D4(c, i + 4)
#define TESSERA_D16(c, i) TESSERA_D8(c, i), TESSERA_D8(c, i + 8)
#define TESSERA_D32(c, i) TESSERA_D16(c, i), TESSERA_D16(c, i + 16)
#define TESSERA_D64(c, i) TESSERA_D32(c, i), TESSERA_D32(c, i + 32)
#define TESSERA_D96(c, i) TESSERA_D64(c, i), TESSERA_D32(c, i + 64)
#define TESSERA_D128(c, i) TESSERA_D64(c, i), TESSERA_D64(c, i + 64)

#define TESSERA_R4 "%0, %1, %2, %3"
#define TESSERA_R8 TESSERA_R4 ", %4, %5, %6, %7"
#define TESSERA_R16 TESSERA_R8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TESSERA_R32 TESSERA_R16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TESSERA_R64 TESSERA_R32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TESSERA_R96 TESSERA_R64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TESSERA_R128 TESSERA_R96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define TESSERA_FROM_SHARED(Sum, c, shape, flags, width, count, i0, i1, i2, ...)                                     \
  __device__ static void from_shared(Sum (&d)[count], uint64_t a, uint64_t b, bool accumulate) {                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #width shape        \
                 " {" TESSERA_R##count "}, %" #i0 ", %" #i1 ", p" flags "; }"                                        \
                 : TESSERA_D##count(c, 0) : "l"(a), "l"(b), "r"(int{accumulate}));                                   \
  }
#define TESSERA_FROM_REGISTERS(name, Sum, c, shape, flags, width, count, i0, i1, i2, i3, i4, i5)                     \
  __device__ static void name(Sum (&d)[count], const uint32_t* a, uint64_t b, bool accumulate) {                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5 ", 0; wgmma.mma_async.sync.aligned.m64n" #width shape        \
                 " {" TESSERA_R##count "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p" flags "; }"        \
                 : TESSERA_D##count(c, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate})); \
  }
#define TESSERA_WGMMA_16(T, shape, width, ...)                                                                       \
  template <> struct Wgmma<T, width> {                                                                               \
    TESSERA_FROM_SHARED(float, "+f", shape, ", 1, 1, 0, 0", width, __VA_ARGS__)                                      \
    TESSERA_FROM_REGISTERS(from_registers_transposed, float, "+f", shape, ", 1, 1, 0", width, __VA_ARGS__)           \
    TESSERA_FROM_REGISTERS(from_registers, float, "+f", shape, ", 1, 1, 1", width, __VA_ARGS__)                      \
  };
#define TESSERA_WGMMA_8(T, Sum, c, shape, flags, width, ...)                                                         \
  template <> struct Wgmma<T, width> {                                                                               \
    TESSERA_FROM_SHARED(Sum, c, shape, flags, width, __VA_ARGS__)                                                    \
    TESSERA_FROM_REGISTERS(from_registers_transposed, Sum, c, shape, flags, width, __VA_ARGS__)                      \
  };
#define TESSERA_WGMMA(...)                                                                                           \
  TESSERA_WGMMA_16(bf16, "k16.f32.bf16.bf16", __VA_ARGS__)                                                           \
  TESSERA_WGMMA_16(fp16, "k16.f32.f16.f16", __VA_ARGS__)                                                             \
  TESSERA_WGMMA_8(fp8, float, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__)                                      \
  TESSERA_WGMMA_8(int8_t, int32_t, "+r", "k32.s32.s8.s8", "", __VA_ARGS__)

// The width, its registers, and the numbers of the operands that follow them.
TESSERA_WGMMA(8, 4, 4, 5, 6, 7, 8, 9)
TESSERA_WGMMA(16, 8, 8, 9, 10, 11, 12, 13)
TESSERA_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
TESSERA_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
TESSERA_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
TESSERA_WGMMA(192, 96, 96, 97, 98, 99, 100, 101)
TESSERA_WGMMA(256, 128, 128, 129, 130, 131, 132, 133)
// clang-format on

// Stores four 8x8 matrices transposed. Lane 8i + j gives the address at which column j of matrix i goes.
__device__ inline void store_matrices_transposed(void* to, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
               "r"(m0), "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

}  // namespace tessera::tile::detail
