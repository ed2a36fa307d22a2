// Decode attention. A decode has too few queries for wgmma's 64 rows, so each of four warps takes a strip of every
// granule with one warp's matrix instructions, and they join their results at the end. Another warp fetches granules,
// and a sixth prepares queries. `Cache` says how, for 16-bit keys and values or for codes.
#pragma once

#include "cuda/attention_task.cuh"
#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/warp_mma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::cuda {

inline constexpr int strip_warps = key_granule / strip_keys;

template <class Cache>
struct DecodeAttention {
  static constexpr int head_size = Cache::head_size;
  static constexpr int blocks_per_sm = decode_blocks_per_sm(head_size);
  static constexpr int threads = (strip_warps + 2) * warp_threads;

  using Parameters = typename Cache::Parameters;
  using Output = Accumulator<head_size>;

  // Each warp's result for some of the tile's rows.
  struct Results {
    alignas(16) float outputs[strip_warps][Cache::joined_rows][head_size];
    float log2_weights[strip_warps][Cache::joined_rows];
  };
  static constexpr int num_stages = ((blocks_per_sm == 2 ? half_sm_shared_bytes : max_shared_bytes) - sizeof(Results) -
                                     2 * sizeof(typename Cache::Queries) - 256) /
                                    sizeof(typename Cache::Granule);

  struct Shared {
    typename Cache::Granule stages[num_stages];
    Results results;
    typename Cache::Queries queries[2];
    Ring<2> query_ring;
    Ring<num_stages> ring;
    bool merges;
  };

  // Each lane looks up one granule's page, so that 32 lookups cost one latency.
  __device__ static void load_granules(const Parameters& p, Shared& shared) {
    const int lane = threadIdx.x % warp_threads;
    Cursor<num_stages> cursor;
    for_each_task<true>(p, [&](const AttentionTask& task) {
      for (int first = task.first_key; first < task.end_key; first += warp_threads * key_granule) {
        const int own_key = first + lane * key_granule;
        const auto own_place = Cache::place(p, task, own_key < task.end_key ? task.page_of(p.op, own_key) : 0, own_key);
#pragma unroll 1
        for (int turn = 0, key = first; turn < warp_threads && key < task.end_key; ++turn, key += key_granule) {
          const auto place = __shfl_sync(0xffffffff, own_place, turn);
          const int num_keys = min(key_granule, task.end_key - key), num_strips = ceil_div(num_keys, strip_keys);
          const int num_stored = Cache::stores_keys(p) ? min(num_keys, task.num_old_keys - key) : num_keys;
          if (!Cache::stores_keys(p)) task.wait_for_keys(key + key_granule);
          if (Cursor<num_stages> own = cursor; elect_one()) {
            const int stage = shared.ring.acquire(own, 2 * num_strips * Cache::strip_bytes(p));
            Cache::load(p, shared.stages[stage], place, num_strips, num_stored, shared.ring.full(stage));
          }
          cursor.advance();
          __syncwarp();
        }
      }
    });
  }

  __device__ static void stage_queries(const Parameters& p, Shared& shared) {
    Cursor<2> cursor;
    for_each_task<true>(p, [&](const AttentionTask& task) {
      const int stage = cursor.stage;
      Cache::stage_queries(p, task, shared.queries[stage], [&] { shared.query_ring.wait_until_free(cursor); });
      shared.query_ring.full(stage).arrive();
    });
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int warp) {
    const int first_row = threadIdx.x % warp_threads / 4;
    const QueryRow rows[2] = {QueryRow::of(p.tiling, first_row), QueryRow::of(p.tiling, first_row + 8)};
    Cursor<2> query_cursor;
    Cursor<num_stages> cursor;
    for_each_task<true>(p, [&](const AttentionTask& task) {
      const int queries = shared.query_ring.receive(query_cursor);
      typename Cache::Reader reader(p, task, shared.queries[queries]);

      Output output{};
      OnlineSoftmax softmax(p.scale);
#pragma unroll 1
      for (int granule = task.first_key; granule < task.end_key; granule += key_granule) {
        const int stage = shared.ring.receive(cursor), key = granule + warp * strip_keys;
        if (key < task.end_key) {
          reader.attend(p, shared.stages[stage], warp, task.end_key - key, task.end_key == task.num_keys, softmax,
                        output, [&](Accumulator<strip_keys>& scores) { edit_scores(p, task, 0, rows, key, scores); });
        }
        shared.ring.release(stage);
      }

      shared.query_ring.release_by_each_lane(queries);
      softmax.normalise(output, reader.value_scale(p));
      join_warps(p, shared.results, task, warp, output, softmax);
      if (task.num_splits > 1) merge_splits<head_size>(p, task, shared.merges);
    });
  }

  __device__ static void join_warps(const Parameters& p, Results& results, const AttentionTask& task, int warp,
                                    const Output& output, const OnlineSoftmax& softmax) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int end_row = min(task.num_tokens * p.tiling.heads, 8 * half + 8);
#pragma unroll 1
      for (int first_row = 8 * half; first_row < 8 * half + 8; first_row += Cache::joined_rows) {
        if (first_row >= end_row) return;
        const int num_rows = min(end_row - first_row, Cache::joined_rows);
        const unsigned own = 8 * half + threadIdx.x % warp_threads / 4 - first_row;
        sync_threads(1, warpgroup_threads);
        if (own < num_rows) {
          results.log2_weights[warp][own] = softmax.log2_denominator(half);
          Cache::store_row(output, half, results.outputs[warp][own]);
        }
        sync_threads(1, warpgroup_threads);
#pragma unroll 1
        for (int piece = threadIdx.x; piece < num_rows * head_size / 4; piece += warpgroup_threads) {
          const int row = piece * 4 / head_size, column = piece * 4 % head_size;
          join_piece<head_size>(p, task, results.outputs, results.log2_weights, row, first_row + row, column);
        }
      }
    }
  }
};

template <class Cache, class Kernel = DecodeAttention<Cache>>
__global__ void __launch_bounds__(Kernel::threads, Kernel::blocks_per_sm)
    decode_attention_kernel(const __grid_constant__ typename Cache::Parameters p) {
  auto& shared = dynamic_shared<typename Kernel::Shared>();
  const int warp = warp_index();

  allow_next_kernel();
  if (threadIdx.x == 0) {
    shared.query_ring.init(strip_warps * warp_threads, warp_threads);
    shared.ring.init(strip_warps);
    publish_barriers();
  }
  __syncthreads();

  if (warp < strip_warps) {
    Kernel::consume(p, shared, warp);
    outlast_previous_kernel();
  } else if (warp == strip_warps) {
    Kernel::stage_queries(p, shared);
  } else {
    Kernel::load_granules(p, shared);
  }
}

template <class Cache>
void enqueue_decode(Queue& queue, const typename Cache::Parameters& p) {
  using Kernel = DecodeAttention<Cache>;
  static_assert(sizeof(typename Kernel::Shared) <=
                (Kernel::blocks_per_sm == 2 ? half_sm_shared_bytes : max_shared_bytes));
  enqueue(queue, "computing attention", decode_attention_kernel<Cache>,
          {.grid = decode_grid(p), .threads = Kernel::threads, .shared_bytes = sizeof(typename Kernel::Shared)}, p);
}

}  // namespace tessera::cuda
