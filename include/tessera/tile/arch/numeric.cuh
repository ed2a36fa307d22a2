// The 16-bit floats, their conversions in pairs, and fast approximate functions.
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
