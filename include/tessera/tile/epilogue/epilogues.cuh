// What a GEMM does to its sums before it stores them. An epilogue is called with some rows of two columns that lie
// eight apart, which is what one thread holds, and changes them in place. Choices made at run time are made once for
// all of those rows.
#pragma once

#include "tessera/tile/arch/numeric.cuh"
#include "tessera/tile/gemm/schedule.h"

namespace tessera::tile::detail {

template <int count>
struct ColumnPair {
  int32_t first_row;
  int32_t end_row;  // rows from here on hold anything, and are not stored
  int32_t column;   // of `low` in the packed weight; `high` is eight further
  bool gated;       // `low` holds gates, and `high` their values
  float low[count];
  float high[count];

  __device__ int32_t row(int i) const { return first_row + i / 2 * 8 + i % 2; }

  // The columns' numbers before packing, of `size` in all: if gated, all gates and then all values.
  __device__ int32_t low_index() const { return gated ? gated_index(column) : column; }
  __device__ int32_t high_index(int32_t size) const { return low_index() + (gated ? size / 2 : 8); }
};

struct AddBias {
  const float* bias = nullptr;  // optional
  int32_t size = 0;

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    if (bias == nullptr) return;
    const int32_t low_index = pair.low_index(), high_index = pair.high_index(size);
    const float low = low_index < size ? bias[low_index] : 0, high = high_index < size ? bias[high_index] : 0;
#pragma unroll
    for (int i = 0; i < count; ++i) pair.low[i] += low, pair.high[i] += high;
  }
};

struct AddMatrix {
  const uint16_t* matrix = nullptr;  // optional
  int64_t stride = 0;
  int32_t num_columns = 0;
  bool is_bf16 = true;  // or fp16

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    if (matrix == nullptr) return;
    const int32_t low_index = min(pair.low_index(), num_columns - 1);
    const int32_t high_index = min(pair.high_index(num_columns), num_columns - 1);
    const int64_t step = unforeseen(stride);
    const uint16_t* row = matrix + pair.first_row * step;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float2 both =
          unpack(is_bf16, pair.row(i) < pair.end_row ? row[low_index] | uint32_t{row[high_index]} << 16 : 0);
      pair.low[i] += both.x, pair.high[i] += both.y;
      row += (i % 2 == 0 ? 1 : 7) * step;
    }
  }
};

__device__ inline float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-log2_e * x)); }

struct Silu {
  __device__ float operator()(float x) const { return x * sigmoid(x); }
};

struct GeluTanh {
  // (1 + tanh(u)) / 2 is sigmoid(2u), which stays accurate where tanh nears -1.
  __device__ float operator()(float x) const { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }
};

struct GeluErf {
  __device__ float operator()(float x) const { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
};

struct SoftCap {
  float cap = 0;

  __device__ float operator()(float x) const { return cap * (2 * sigmoid(2 * fast_reciprocal(cap) * x) - 1); }
};

// Applies the function numbered `choice`, counting from 1, to every sum or only to the gates. 0 applies none.
template <class... Functions>
struct ActivateOneOf : Functions... {
  int choice = 0;

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    int number = 0;
    ((++number == choice ? apply(static_cast<const Functions&>(*this), pair) : void()), ...);
  }

  template <class Function, int count>
  __device__ static void apply(Function function, ColumnPair<count>& pair) {
#pragma unroll
    for (int i = 0; i < count; ++i) pair.low[i] = function(pair.low[i]);
    if (pair.gated) return;
#pragma unroll
    for (int i = 0; i < count; ++i) pair.high[i] = function(pair.high[i]);
  }
};

template <class... Steps>
struct Chain : Steps... {
  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    (Steps::operator()(pair), ...);
  }
};

}  // namespace tessera::tile::detail
