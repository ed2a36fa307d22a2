// The narrow types, their conversions a register at a time, and fast approximate functions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <concepts>
#include <cstdint>

namespace tessera::tile {

using bf16 = __nv_bfloat16;
using fp16 = __half;

template <class T>
concept Half = std::same_as<T, bf16> || std::same_as<T, fp16>;

namespace detail {

// E4M3.
enum class fp8 : uint8_t {};

// What the instruction that came with sm_89 gives. Adding a power of two whose last bit is worth a step does the
// rounding, and 2^-120 then gives the float the exponent of an fp8, subnormals included.
__device__ inline uint32_t fp8_by_arithmetic(float x) {
  const float magnitude = fminf(fabsf(x), 448);
  const float rounder = __uint_as_float(__float_as_uint(fmaxf(magnitude, 0x1p-6f)) & 0x7f800000) * 0x1p20f;
  const uint32_t code = __float_as_uint(__fadd_rn(__fadd_rn(magnitude, rounder), -rounder) * 0x1p-120f) >> 20;
  return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}

// These two round to nearest even and saturate. The first value takes the lowest address.
__device__ inline uint32_t pack_fp8(float a, float b, float c, float d) {
#if __CUDA_ARCH__ < 890
  return fp8_by_arithmetic(a) | fp8_by_arithmetic(b) << 8 | fp8_by_arithmetic(c) << 16 | fp8_by_arithmetic(d) << 24;
#else
  uint32_t four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
#endif
}

__device__ inline uint32_t pack_int8(float a, float b, float c, float d) {
  uint32_t four;
  asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(four)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  return four;
}

// (bits & mask) ^ flips in one instruction, which the compiler does not find when both are constants.
__device__ inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

// Two of a word's bytes, each with its sign extended to 16 bits.
__device__ inline uint32_t extend_bytes(uint32_t word, uint32_t first, uint32_t second) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(0x8080 | first * 0x11 | second * 0x1100));
  return pair;
}

// `first` takes the lower address.
template <Half T>
__device__ inline uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (std::same_as<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <Half T>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::same_as<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// The same two, for code that learns the type at run time.
__device__ inline uint32_t pack(bool is_bf16, float first, float second) {
  return is_bf16 ? pack<bf16>(first, second) : pack<fp16>(first, second);
}

__device__ inline float2 unpack(bool is_bf16, uint32_t pair) {
  return is_bf16 ? unpack<bf16>(pair) : unpack<fp16>(pair);
}

// Keeps the compiler from computing things from this value early, and then holding them in registers through a loop.
__device__ inline int64_t unforeseen(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline constexpr float log2_e = 1.44269504f;

}  // namespace detail
}  // namespace tessera::tile
