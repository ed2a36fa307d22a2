// Counts a product's tiles from its experts' offsets, which only the device knows.
#pragma once

#include "tessera/tile/arch/sync.cuh"
#include "tessera/tile/gemm/schedule.h"
#include "tessera/tile/layout/fragment.h"

namespace tessera::tile::detail {

// By one warp. Each lane counts the tiles of some consecutive experts.
template <int tile_rows>
__device__ inline void list_expert_tiles(const int32_t* offsets, int num_experts, ExpertTiles& list) {
  constexpr int each = max_gemm_experts / warp_threads;
  const int lane = threadIdx.x % warp_threads, first = lane * each;
  wait_for_previous_kernel();
  int rows[each + 1], num_tiles = 0;
#pragma unroll
  for (int i = 0; i <= each; ++i) rows[i] = offsets[min(first + i, num_experts)];
#pragma unroll
  for (int i = 0; i < each; ++i) num_tiles += ceil_div(rows[i + 1] - rows[i], tile_rows);
  int end = num_tiles;
  for (int distance = 1; distance < warp_threads; distance *= 2) {
    const int before = __shfl_up_sync(0xffffffff, end, distance);
    if (lane >= distance) end += before;
  }
#pragma unroll
  for (int i = each; i > 0; --i) {
    list.first_rows[first + i] = rows[i], list.first_tile_rows[first + i] = end;
    end -= ceil_div(rows[i] - rows[i - 1], tile_rows);
  }
  if (first == 0) list.first_rows[0] = rows[0], list.first_tile_rows[0] = 0;
}

}  // namespace tessera::tile::detail
