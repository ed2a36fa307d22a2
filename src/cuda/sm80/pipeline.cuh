// What the sm_80 kernels share: a ring of stages that all of a block's threads fill with cp.async and then read.
#pragma once

#include "cuda/common.cuh"
#include "tessera/tile/arch/async_copy.cuh"
#include "tessera/tile/arch/warp_mma.cuh"
#include "tessera/tile/gemm/schedule.h"
#include "tessera/tile/mma.cuh"

namespace tessera::cuda {

// For each step in turn, `fetch(step, stage)` starts this thread's copies, `finish(stage)` may change what those
// brought, and `use(step, stage)` sees what all threads brought. One loop, so that the code of each is there once.
template <int num_stages, class Fetch, class Finish, class Use>
__device__ inline void run_pipeline(Range steps, Fetch fetch, Finish finish, Use use) {
  constexpr int ahead = num_stages - 1;
#pragma unroll 1
  for (int step = steps.begin - ahead, free_stage = 0; step < steps.end; ++step) {
    const int stage = free_stage == ahead ? 0 : free_stage + 1;
    if (step >= steps.begin) {
      wait_for_copies<ahead - 1>();
      finish(stage);
      __syncthreads();
    }
    if (step + ahead < steps.end) fetch(step + ahead, free_stage);
    commit_copies();
    if (step >= steps.begin) use(step, stage);
    free_stage = stage;
  }
}

// A lane's place in a swizzled tile of 128-byte panels. Others lie a constant and an exclusive or away from it, so
// that an unrolled loop needs few registers for addresses.
template <int num_rows>
class TilePlace {
 public:
  __device__ TilePlace(void* tile, unsigned row, unsigned byte)
      : tile_(static_cast<char*>(tile)), offset_((byte / 128 * num_rows + row) * 128 + (byte % 128 ^ row % 8 * 16)) {}

  // `rows` is a multiple of 8, and `bytes` has no bit in common with the place's own.
  __device__ char* moved(int rows, int bytes) const {
    return tile_ + (offset_ ^ bytes % 128) + (bytes / 128 * num_rows + rows) * 128;
  }

 private:
  char* tile_;
  unsigned offset_;
};

// Where a lane points load_matrices() for a left operand, or a transposed right one: 16 rows of 32 bytes.
template <int num_rows>
__device__ inline TilePlace<num_rows> left_place(void* tile, int first_row) {
  return {tile, first_row + threadIdx.x % 16, threadIdx.x & 16};
}

// The same for two right operands, of eight rows each.
template <int num_rows>
__device__ inline TilePlace<num_rows> right_place(void* tile, int first_row) {
  return {tile, first_row + (threadIdx.x & 16) / 2 + threadIdx.x % 8, (threadIdx.x & 8) * 2};
}

// Two of a word's FP8 codes with T's exponents, which makes them fp8_shortfall<T> times too small. It is exact, and
// needs no instruction for FP8. The NaNs become 480.
template <Half T>
__device__ inline uint32_t fp8_pair_as(uint32_t four, uint32_t first) {
  const uint32_t both = extend_bytes(four, first, first + 1);
  return std::same_as<T, bf16> ? both << 4 & 0x87f087f0 : both << 7 & 0xbf80bf80;
}

template <Half T>
inline constexpr float fp8_shortfall = std::same_as<T, bf16> ? 0x1p120f : 0x1p8f;

// Adds four products to an fp32 sum, in order.
__device__ inline void add_products(float& sum, float4 a, float4 b) {
  sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

}  // namespace tessera::cuda
