// One row of logits, as a block reads it.
#pragma once

#include "cuda/common.cuh"

namespace tessera::cuda {

inline constexpr int logit_threads = 1024;

// Orders floats as unsigned integers. Adding 0 makes the two zeros one.
__device__ inline uint32_t ordered_bits(float x) {
  const uint32_t bits = __float_as_uint(__fadd_rn(x, 0));
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_ordered_bits(uint32_t bits) {
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// The sum of `value` over this lane and those before it.
template <class T>
__device__ inline T sum_through_lane(T value) {
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = __shfl_up_sync(0xffffffff, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

struct Logits {
  const float* values;
  int size;

  // Calls visit(id, logit) for this thread's share of the row: the ids for which id / 4 % logit_threads is its index.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 8
    for (int id = threadIdx.x * 4; id + 4 <= size; id += logit_threads * 4) {
      const float4 x = *reinterpret_cast<const float4*>(values + id);
      visit(id, x.x), visit(id + 1, x.y), visit(id + 2, x.z), visit(id + 3, x.w);
    }
    if (threadIdx.x != size / 4 % logit_threads) return;
#pragma unroll 1
    for (int id = size / 4 * 4; id < size; ++id) visit(id, values[id]);
  }
};

// A logit and its id as one number: larger for the larger logit, then for the lower id. Never zero.
using Rank = unsigned long long;

__device__ inline Rank rank_of(float logit, int id) {
  return Rank{ordered_bits(logit)} << 32 | ~static_cast<uint32_t>(id);
}
__device__ inline int id_of(Rank rank) { return ~static_cast<uint32_t>(rank); }
__device__ inline float logit_of(Rank rank) { return from_ordered_bits(rank >> 32); }

struct Survey {
  bool finite;
  Rank best;
  float own_top;  // of this thread's share
};

__device__ inline Survey survey(const Logits& logits) {
  float top = -INFINITY, poison = 0;
  int top_id = 0;
  logits.for_each([&](int id, float x) {
    if (x > top) top = x, top_id = id;
    poison = fmaf(x, 0, poison);  // NaN from the first logit that is not finite
  });
  return {!__syncthreads_or(isnan(poison)), reduce_block(rank_of(top, top_id), Max{}), top};
}

}  // namespace tessera::cuda
