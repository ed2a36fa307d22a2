// The scales that turn a tile's sums of 8-bit products into values: one for each weight row and each input row.
#pragma once

#include "tessera/tile/mma.cuh"

namespace tessera::tile::detail {

// They are fetched before the tile is multiplied, so that nothing waits for them. Each warp holds all the input rows',
// one in each lane for every 32.
template <int rows>
class TileScales {
 public:
  // `of_weight` is for this warpgroup's 64 rows, and optional. Input rows from `num_inputs` on have the scale `fixed`.
  __device__ TileScales(const float* of_weight, const float* of_inputs, int32_t num_inputs, float fixed) {
    const int weight_row = accumulator_coord(threadIdx.x % warpgroup_threads, 0).row;
#pragma unroll
    for (int i = 0; i < 2; ++i) weight_[i] = of_weight != nullptr ? of_weight[weight_row + 8 * i] : 1;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = i * warp_threads + threadIdx.x % warp_threads;
      inputs_[i] = row < num_inputs ? of_inputs[row] : fixed;
    }
  }

  // Scales the sums of the next input rows: a multiple of 32, or all.
  template <int width>
  __device__ void apply_next(Accumulator<width>& sums) {
#pragma unroll
    for (int i = 0; i < width / 4; ++i) {
      const float input = __shfl_sync(0xffffffff, inputs_[i / 8], i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      sums.values[i / 2 * 4 + i % 2] *= weight_[0] * input;
      sums.values[i / 2 * 4 + i % 2 + 2] *= weight_[1] * input;
    }
#pragma unroll
    for (int i = width / warp_threads; i < count; ++i) inputs_[i - width / warp_threads] = inputs_[i];
  }

 private:
  static constexpr int count = ceil_div(rows, warp_threads);

  float weight_[2];
  float inputs_[count];
};

}  // namespace tessera::tile::detail
