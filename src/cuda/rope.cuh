// The arithmetic of `rope_store`. A thread holds eight elements from each half of a head, which has a power of two of
// lanes, whose last may idle.
#pragma once

#include "cuda/common.cuh"

namespace tessera::cuda {

// Whether each element's partner is in its own thread, if anything is rotated.
inline bool rotates_by_halves(const RopeStore& op) {
  const int32_t distance = op.pair_distance != 0 ? op.pair_distance : op.angles.num_columns / 2;
  return op.angles.data == nullptr || 2 * distance == op.heads.size;
}

__device__ inline void rotate(float& first, float& second, float cosine, float sine) {
  const float rotated = fmaf(first, cosine, -second * sine);
  second = fmaf(second, cosine, first * sine);
  first = rotated;
}

// For whole warps. Threads without a `gain`, which is for the whole head, change nothing. Returns the RMS's inverse.
__device__ inline float normalize_head(Eight& low, Eight& high, int column, int size, int lanes, const float* gain,
                                       float epsilon) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(low[i], low[i], fmaf(high[i], high[i], squares));
  squares = reduce_lanes(squares, lanes, Sum{});
  if (gain == nullptr) return 1;
  const float scale = rsqrtf(__fdividef(squares, size) + epsilon);
  const Eight low_gain = Eight::load(gain + column), high_gain = Eight::load(gain + size / 2 + column);
#pragma unroll
  for (int i = 0; i < 8; ++i) low[i] *= scale * low_gain[i], high[i] *= scale * high_gain[i];
  return scale;
}

}  // namespace tessera::cuda
