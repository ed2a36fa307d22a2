// Adds and stores the sums of a tile whose depth the blocks of a cluster have split, in the order of their ranks.
#pragma once

#include <algorithm>

#include "tessera/tile/epilogue/store.cuh"

namespace tessera::tile::detail {

// It lies in shared memory, where the block's stages were.
template <int rows, int chunk_rows, int consumer_threads>
class SplitSums {
  // Split sums are shared out in batches of rows. A group is eight rows: four registers in each thread.
  static constexpr int batch_groups = rows == 128 ? 4 : rows >= 64 ? 2 : 1;
  static constexpr int num_batches = rows / 8 / batch_groups;
  static constexpr int max_parts = [] {
    int most = 0;
    for (int splits = 2; splits <= max_gemm_splits; ++splits) most = std::max(most, round_up(num_batches, splits));
    return most;
  }();

 public:
  // The blocks take the batches in turn. Once none needs its stages, each puts every batch of its sums in the block
  // that finishes it, where the parts of a batch lie side by side. `chunk_at(row)` gives this block's sums of some
  // rows.
  template <class Chunk, class Epilogue>
  __device__ void finish(Barrier& arrived, Chunk chunk_at, const GemmTile& tile, const Epilogue& epilogue,
                         const GemmOutput& out) {
    constexpr int batch_rows = 8 * batch_groups;
    const int num_splits = gridDim.y, num_rows = tile.end_row - tile.origin.row;
    cluster_arrive_relaxed();
    if (threadIdx.x == 0) {
      int num_parts = 0;
      for (int batch = blockIdx.y; batch * batch_rows < num_rows; batch += num_splits) num_parts += num_splits - 1;
      arrived.arrive_expecting(num_parts * sizeof(parts_[0]));
    }
    cluster_wait();

    int owner = 0, part = blockIdx.y;
#pragma unroll 1
    for (int row = 0; row < num_rows; row += chunk_rows) {
      const Accumulator<chunk_rows> chunk = chunk_at(tile.origin.row + row);
#pragma unroll
      for (int batch = 0; batch < chunk_rows / batch_rows; ++batch) {
        if (row + batch * batch_rows >= num_rows) break;
#pragma unroll
        for (int i = 0; i < batch_groups; ++i) {
          const float* v = chunk.values + 4 * (batch * batch_groups + i);
          if (owner == blockIdx.y) {
            parts_[part][i][threadIdx.x] = {v[0], v[1], v[2], v[3]};
          } else {
            send_to_peer(&parts_[part][i][threadIdx.x], v, arrived, owner);
          }
        }
        if (++owner == num_splits) owner = 0, part += num_splits;
      }
    }

    arrived.wait(0);
#pragma unroll 1
    for (int first = 0; (first + blockIdx.y) * batch_rows < num_rows; first += num_splits) {
      Accumulator<batch_rows> total{};
#pragma unroll 1
      for (int split = 0; split < num_splits; ++split) {
#pragma unroll
        for (int i = 0; i < batch_groups; ++i) {
          const float4 four = parts_[first + split][i][threadIdx.x];
          float* v = total.values + 4 * i;
          v[0] += four.x, v[1] += four.y, v[2] += four.z, v[3] += four.w;
        }
      }
      const GemmTile share{{tile.origin.row + static_cast<int>(first + blockIdx.y) * batch_rows, tile.origin.column},
                           tile.end_row};
      if (!epilogue.needs_rare && out.is_only_halves()) {
        store_halves(apply_epilogue(total, share, out.gated, epilogue.common), out);
      } else {
        store_directly(apply_epilogue(total, share, out.gated, epilogue), out);
      }
    }
  }

 private:
  float4 parts_[max_parts][batch_groups][consumer_threads];
};

}  // namespace tessera::tile::detail
