// What turns a tile's sums into values: a bias and, if the inputs have 8 bits, a scale for each weight and input row.
#pragma once

#include "tessera/tile/gemm/schedule.h"
#include "tessera/tile/mma.cuh"

namespace tessera::tile::detail {

struct GemmTerms {
  const float* bias = nullptr;  // optional; if the weight is gated, all gates' and then all values'
  int32_t bias_size = 0;
  const float* in_scales = nullptr;  // without them, every row has `in_scale`
  float in_scale = 1;
};

// One thread's share. It is fetched before the tile is multiplied, so that nothing waits for it. Each warp holds all
// the input rows' scales, one in each lane for every 32.
template <int rows, class Product>
class TileTerms {
  static constexpr bool scaled = sizeof(typename Product::Input) == 1;

 public:
  // The tile is one warpgroup's. `weight_scales` is for its 64 columns, and optional.
  __device__ TileTerms(const GemmTerms& terms, const GemmTile& tile, const float* weight_scales, bool gated,
                       bool biased) {
    const int in_tile = accumulator_coord(threadIdx.x % warpgroup_threads, 0).row,
              column = tile.origin.column + in_tile;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = gated ? gated_index(column) + i * (terms.bias_size / 2) : column + 8 * i;
      bias_[i] = biased && index < terms.bias_size ? terms.bias[index] : 0;
      weight_[i] = weight_scales != nullptr ? weight_scales[in_tile + 8 * i] : 1;
    }
#pragma unroll
    for (int i = 0; i < (scaled ? count : 0); ++i) {
      const int row = tile.origin.row + i * warp_threads + threadIdx.x % warp_threads;
      inputs_[i] = terms.in_scales != nullptr && row < tile.end_row ? terms.in_scales[row] : terms.in_scale;
    }
  }

  // The values of `width` input rows from `first_row` on, a multiple of it. Registers cannot be indexed, so each first
  // row has a branch of its own, in which the first operation on the sums also copies them out.
  template <int width, class Sum>
  __device__ Accumulator<width> apply(const Accumulator<rows, Sum>& sums, int first_row) const {
    Accumulator<width> values;
    float inputs[ceil_div(width, warp_threads)];
    take<0, rows / width>(sums, first_row, values, inputs);
#pragma unroll
    for (int i = 0; i < (scaled ? width / 4 : 0); ++i) {
      const float input = __shfl_sync(0xffffffff, inputs[i / 8], i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      float &low = values.values[i / 2 * 4 + i % 2], &high = values.values[i / 2 * 4 + i % 2 + 2];
      low = fmaf(low, input, bias_[0]), high = fmaf(high, input, bias_[1]);
    }
    return values;
  }

 private:
  static constexpr int count = ceil_div(rows, warp_threads);

  template <int begin, int end, int width, class Sum, int num_inputs>
  __device__ void take(const Accumulator<rows, Sum>& sums, int first_row, Accumulator<width>& values,
                       float (&inputs)[num_inputs]) const {
    constexpr int middle = (begin + end) / 2;
    if constexpr (end - begin == 1) {
      // Adding it keeps the compiler from taking every branch's work out of the caller's loop, and spilling the
      // results.
      const int zero = rows > width ? first_row - begin * width : 0;
#pragma unroll
      for (int i = 0; i < values.count; ++i) {
        Sum sum = sums.values[begin * values.count + i];
        if constexpr (std::is_integral_v<Sum>) sum += zero;
        const float term = __int_as_float(__float_as_int(scaled ? weight_[i / 2 % 2] : bias_[i / 2 % 2]) + zero);
        values.values[i] =
            scaled ? static_cast<float>(sum) * term : fmaf(static_cast<float>(sum), Product::sum_scale, term);
      }
#pragma unroll
      for (int i = 0; i < (scaled ? num_inputs : 0); ++i) inputs[i] = inputs_[begin * num_inputs + i];
    } else if (first_row < middle * width) {
      take<begin, middle>(sums, first_row, values, inputs);
    } else {
      take<middle, end>(sums, first_row, values, inputs);
    }
  }

  float bias_[2];
  float weight_[2];
  float inputs_[count];
};

}  // namespace tessera::tile::detail
