// Takes a GEMM's sums from registers, through the epilogue, to the output. The accumulators hold the output
// transposed: their rows are its columns.
#pragma once

#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/epilogue/epilogues.cuh"
#include "tessera/tile/mma.cuh"

namespace tessera::tile::detail {

struct GemmOutput {
  void* data = nullptr;
  bool is_fp32 = false;  // or the operands' type
  int32_t num_rows = 0;
  int32_t num_columns = 0;
  int64_t stride = 0;
  bool gated = false;  // each column is the product of two of the weight's; see gated_column()
};

// `origin` is the accumulator's corner, as an output row and a column of the packed weight. A gated result is in `low`.
template <int width, class Epilogue>
__device__ inline ColumnPair<width / 4> apply_epilogue(const Accumulator<width>& sums, Coord origin, bool gated,
                                                       const Epilogue& epilogue) {
  ColumnPair<width / 4> pair;
  pair.column = origin.column + accumulator_coord(threadIdx.x % warpgroup_threads, 0).row;
  pair.gated = gated;
#pragma unroll
  for (int i = 0; i < width / 4; ++i) {
    pair.low[i] = sums.values[i / 2 * 4 + i % 2];
    pair.high[i] = sums.values[i / 2 * 4 + i % 2 + 2];
  }
  epilogue(pair);
  if (gated) {
#pragma unroll
    for (int i = 0; i < width / 4; ++i) pair.low[i] *= pair.high[i];
  }
  return pair;
}

template <class Element, int count>
__device__ inline void store_elements(const ColumnPair<count>& pair, int32_t first_row, const GemmOutput& out) {
  const int32_t column = pair.gated ? gated_index(pair.column) : pair.column;
  const bool has_low = column < out.num_columns, has_high = !pair.gated && column + 8 < out.num_columns;
  first_row += accumulator_coord(threadIdx.x % warpgroup_threads, 0).column;
  Element* to = static_cast<Element*>(out.data) + first_row * out.stride + column;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const bool has_row = first_row + i / 2 * 8 + i % 2 < out.num_rows;
    if (has_row && has_low) to[0] = static_cast<Element>(pair.low[i]);
    if (has_row && has_high) to[8] = static_cast<Element>(pair.high[i]);
    to += (i % 2 == 0 ? 1 : 7) * out.stride;
  }
}

// Straight from registers: the shortest way for a few rows, and whole sectors for fp32.
template <Half T, int count>
__device__ inline void store_directly(const ColumnPair<count>& pair, int32_t first_row, const GemmOutput& out) {
  if (out.is_fp32) {
    store_elements<float>(pair, first_row, out);
  } else {
    store_elements<T>(pair, first_row, out);
  }
}

// One warpgroup's way out for large tiles: stmatrix transposes 64 rows into one buffer while TMA drains the other.
template <Half T>
class StagedStore {
 public:
  static constexpr int chunk_rows = 64;

  // `turn` is the buffer that this warpgroup used last.
  __device__ void store(const ColumnPair<chunk_rows / 4>& pair, Coord origin, const CUtensorMap& map, int barrier,
                        int& turn) {
    const int thread = threadIdx.x % warpgroup_threads, warp = thread / warp_threads, lane = thread % warp_threads;
    const auto low = [&](int row) { return pack<T>(pair.low[row / 4], pair.low[row / 4 + 1]); };
    const auto high = [&](int row) { return pack<T>(pair.high[row / 4], pair.high[row / 4 + 1]); };
    Buffer& buffer = buffers_[turn ^= 1];
    if (thread == 0) tma_wait_for_store_reads<1>();
    sync_threads(barrier, warpgroup_threads);
    if (pair.gated) {
#pragma unroll
      for (int row = 0; row < chunk_rows; row += 32) {
        store_matrices_transposed(buffer.gated.at(row + lane, warp * 8), low(row), low(row + 8), low(row + 16),
                                  low(row + 24));
      }
    } else {
#pragma unroll
      for (int row = 0; row < chunk_rows; row += 16) {
        store_matrices_transposed(buffer.plain.at(row + lane / 16 * 8 + lane % 8, warp * 16 + lane / 8 % 2 * 8),
                                  low(row), high(row), low(row + 8), high(row + 8));
      }
    }
    fence_async_proxy();
    sync_threads(barrier, warpgroup_threads);
    if (thread == 0) tma_store(map, {pair.gated ? origin.column / 2 : origin.column, origin.row, 0}, &buffer);
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void drain() {
    if (threadIdx.x % warpgroup_threads == 0) tma_wait_for_store_reads<0>();
  }

 private:
  union Buffer {
    SharedTile<T, chunk_rows, 64> plain;
    SharedTile<T, chunk_rows, 32, 64> gated;
  };
  Buffer buffers_[2];
};

}  // namespace tessera::tile::detail
