// The running softmax of flash attention, over the two accumulator rows that each thread holds a quarter of.
#pragma once

#include "cuda/common.cuh"
#include "tessera/tile/mma.cuh"

namespace tessera::cuda {

class OnlineSoftmax {
 public:
  // `scale` multiplies scores into powers of two, and is positive.
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {}

  // Turns a block of scores into weights relative to the new maximum. The old one stays while no weight passes
  // 2^slack, which spares most blocks their correction.
  template <int slack, int width>
  __device__ void weigh(Accumulator<width>& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = max_[row];
      for_each_in_row(scores, row, [&](float score) { top = fmaxf(top, score); });
      top = reduce_lanes(top, 4, Max{});
      if (slack > 0 && (top - max_[row]) * scale_ <= slack) top = max_[row];
      correction_[row] = fast_exp2((max_[row] - top) * scale_);
      max_[row] = top;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float offset = max_[row] * scale_;
      sum_[row] *= correction_[row];
      for_each_in_row(scores, row, [&](float& score) { sum_[row] += score = fast_exp2(score * scale_ - offset); });
    }
  }

  __device__ bool has_new_maximum() const { return correction_[0] != 1 || correction_[1] != 1; }

  // Makes what earlier blocks added to the output relative to the maximum that the last `weigh` found.
  template <int width>
  __device__ void correct(Accumulator<width>& output, float factor = 1) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      for_each_in_row(output, row, [&](float& value) { value *= correction_[row] * factor; });
    }
  }

  // A row that saw no key ends as zeros, with a denominator that is negligible beside any other.
  template <int width>
  __device__ void normalise(Accumulator<width>& output, float factor) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      sum_[row] = fmaxf(reduce_lanes(sum_[row], 4, Sum{}), 0x1p-30f);
      correction_[row] = fast_reciprocal(sum_[row]);
    }
    correct(output, factor);
  }

  // After `normalise`.
  __device__ float log2_denominator(int row) const { return max_[row] * scale_ + __log2f(sum_[row]); }

 private:
  template <int width, class Visit>
  __device__ static void for_each_in_row(Accumulator<width>& tile, int row, Visit visit) {
#pragma unroll
    for (int i = 0; i < tile.count; i += 4) visit(tile.values[i + 2 * row]), visit(tile.values[i + 2 * row + 1]);
  }

  float scale_;
  float max_[2] = {-1e30f, -1e30f};  // finite, since a window may hide all of a row's first block
  float sum_[2] = {0, 0};
  float correction_[2];
};

}  // namespace tessera::cuda
