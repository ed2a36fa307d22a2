// Tiles in shared memory and in registers, and their products.
#pragma once

#include "tessera/tile/arch/wgmma.cuh"
#include "tessera/tile/layout/fragment.h"
#include "tessera/tile/layout/layouts.h"

namespace tessera::tile::detail {

template <class T, int num_rows, int num_columns, int panel_bytes = 128>
struct alignas(1024) SharedTile {
  using Layout = Swizzled<num_rows, sizeof(T), panel_bytes>;
  static constexpr int panel_columns = Layout::panel_columns;
  static_assert(num_columns % panel_columns == 0, "a shared tile is made of whole panels");

  T elements[num_rows * num_columns];

  __device__ T* at(int row, int column) { return elements + Layout{}({row, column}); }

  // Where a TMA box goes: `row` is a multiple of 8, at which the swizzle moves nothing.
  __device__ T* box(int row, int panel) { return elements + (panel * num_rows + row) * panel_columns; }
};

// A warpgroup's [64][num_columns], spread over its threads as accumulator_coord() says.
template <int num_columns, class Sum = float>
struct Accumulator {
  static constexpr int count = num_columns / 2;
  Sum values[count];
};

// The same matrix rounded to T, as the left operand of another product.
template <Half T, int num_columns>
struct RegisterTile {
  uint32_t pairs[num_columns / 4];

  __device__ void assign(const Accumulator<num_columns>& from) {
#pragma unroll
    for (int i = 0; i < num_columns / 4; ++i) pairs[i] = pack<T>(from.values[2 * i], from.values[2 * i + 1]);
  }
};

// A wgmma takes 32 bytes of each row. This is where those of step `index` begin in a tile of `num_rows`.
__device__ constexpr uint32_t step_offset_bytes(int index, int num_rows) {
  return index / 4 * num_rows * 128 + index % 4 * 32;
}

// Starts d (+)= a * b^T as one wgmma group.
template <class T, int width, int depth, class Sum>
__device__ inline void start_product_transposed(Accumulator<width, Sum>& d, const SharedTile<T, mma_rows, depth>& a,
                                                const SharedTile<T, width, depth>& b, bool accumulate) {
  const uint64_t a_start = matrix_descriptor(&a), b_start = matrix_descriptor(&b);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < depth * int{sizeof(T)} / 32; ++i) {
    Wgmma<T, width>::from_shared(d.values, advance_descriptor(a_start, step_offset_bytes(i, mma_rows)),
                                 advance_descriptor(b_start, step_offset_bytes(i, width)), accumulate || i > 0);
  }
  wgmma_commit();
}

// The same, with one 128-byte panel of b and as much of a in registers, which are in use until the group ends.
template <class T, int width, int depth>
__device__ inline void start_product_transposed(Accumulator<width>& d, uint32_t (&a)[16],
                                                const SharedTile<T, width, depth>& b, int panel, bool accumulate) {
  const uint64_t b_start = matrix_descriptor(&b);
  pin(a);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Wgmma<T, width>::from_registers_transposed(
        d.values, a + 4 * i, advance_descriptor(b_start, step_offset_bytes(4 * panel + i, width)), accumulate || i > 0);
  }
  wgmma_commit();
}

// Starts d (+)= a * b as one wgmma group. `a` is in use until the group ends.
template <Half T, int width, int depth>
__device__ inline void start_product(Accumulator<width>& d, RegisterTile<T, depth>& a,
                                     const SharedTile<T, depth, width>& b, bool accumulate) {
  const uint64_t b_start = matrix_descriptor(&b, depth * 128);
  pin(a.pairs);
  pin(d.values);
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < depth; k += mma_depth) {
    Wgmma<T, width>::from_registers(d.values, a.pairs + k / 4, advance_descriptor(b_start, k * 128),
                                    accumulate || k > 0);
  }
  wgmma_commit();
}

// Waits for the group that computes `d`, with `pending` later ones still running.
template <int pending, int width, class Sum>
__device__ inline void finish_product(Accumulator<width, Sum>& d) {
  wgmma_wait<pending>();
  pin(d.values);
}

// Rounds the first or second of the two rows that this thread shares with three others. The four trade pairs, so that
// each can call store(column, 16 bytes from there on). Whole warps call it.
template <Half T, int width, class Store>
__device__ inline void store_row(const Accumulator<width>& from, int row, Store store) {
  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int column = 0; column < width; column += 32) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = from.values + column / 2 + 4 * i + 2 * row;
      pairs[i] = pack<T>(pair[0], pair[1]);
    }
    const auto trade = [&](int distance, uint32_t& low, uint32_t& high) {
      const bool is_upper = (lane & distance) != 0;
      const uint32_t received = __shfl_xor_sync(0xffffffff, is_upper ? low : high, distance);
      low = is_upper ? received : low;
      high = is_upper ? high : received;
    };
    trade(1, pairs[0], pairs[1]), trade(1, pairs[2], pairs[3]);
    trade(2, pairs[0], pairs[2]), trade(2, pairs[1], pairs[3]);
    store(column + 8 * lane, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

}  // namespace tessera::tile::detail
