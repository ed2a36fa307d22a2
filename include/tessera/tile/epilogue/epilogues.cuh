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

  // Applies a function to every sum, or only to the gates.
  template <class Function>
  __device__ void activate(Function function) {
#pragma unroll
    for (int i = 0; i < count; ++i) low[i] = function(low[i]);
    if (gated) return;
#pragma unroll
    for (int i = 0; i < count; ++i) high[i] = function(high[i]);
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

// x * sigmoid(x * (linear + cubic * x^2)), on every sum or only on the gates.
struct SigmoidUnit {
  float linear = 0;  // times -log2(e), like `cubic`; 0 changes nothing
  float cubic = 0;

  static constexpr SigmoidUnit silu() { return {-log2_e}; }

  // (1 + tanh(u)) / 2 is sigmoid(2u), which stays accurate where tanh nears -1.
  static constexpr SigmoidUnit gelu_tanh() { return {-log2_e * 1.59576912f, -log2_e * 1.59576912f * 0.044715f}; }

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    if (linear != 0)
      pair.activate([&](float x) { return x * fast_reciprocal(1 + fast_exp2(x * fmaf(cubic * x, x, linear))); });
  }
};

struct GeluErf {
  bool wanted = false;

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    if (wanted) pair.activate([](float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); });
  }
};

// cap * tanh(x / cap).
struct SoftCap {
  float cap = 0;  // 0 changes nothing

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    if (cap == 0) return;
    pair.activate([&](float x) { return cap * tanhf(x * fast_reciprocal(cap)); });
  }
};

template <class... Steps>
struct Chain : Steps... {
  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    (Steps::operator()(pair), ...);
  }
};

// The GEMM has a loop for the common step alone and another for both. An epilogue's code is cold, and each jump over
// some of it costs about a hundred cycles.
template <class Rare, class Common>
struct RareThenCommon {
  bool needs_rare = false;
  Common common;
  Rare rare;

  template <int count>
  __device__ void operator()(ColumnPair<count>& pair) const {
    if (needs_rare) rare(pair);
    common(pair);
  }
};

}  // namespace tessera::tile::detail
