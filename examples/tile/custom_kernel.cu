// A Hopper kernel from the primitives: each query's highest score over all keys, without ever storing the scores. One
// warp streams keys through a ring with TMA, and a warpgroup multiplies them by its 64 queries.
#include <cstdio>

#include "tessera/tile/primitives.cuh"
#include "tessera/tile/utilities.cuh"

namespace tile = tessera::tile;
using tile::bf16;

constexpr int block_queries = 64, block_keys = 64, depth = 64, num_stages = 3;
constexpr int consumer_threads = 128, consumer_warps = 4;

__global__ void best_scores(const __grid_constant__ CUtensorMap query_map, const __grid_constant__ CUtensorMap key_map,
                            int num_queries, int num_keys, float* best) {
  __shared__ tile::SharedTile<bf16, block_queries, depth> queries;
  __shared__ tile::SharedTile<bf16, block_keys, depth> keys[num_stages];
  __shared__ tile::Ring<num_stages> ring;
  if (threadIdx.x == 0) {
    ring.init(consumer_warps);
    tile::publish_barriers();
  }
  __syncthreads();

  const int first_query = blockIdx.x * block_queries;
  tile::Cursor<num_stages> cursor;
  if (threadIdx.x == consumer_threads) {
    for (int first_key = 0; first_key < num_keys; first_key += block_keys) {
      // The queries arrive with the first keys.
      const int stage = ring.acquire(cursor, sizeof(keys[0]) + (first_key == 0 ? sizeof(queries) : 0));
      if (first_key == 0) tile::tma_load(&queries, query_map, {0, first_query, 0}, ring.full(stage));
      tile::tma_load(&keys[stage], key_map, {0, first_key, 0}, ring.full(stage));
    }
  } else if (threadIdx.x < consumer_threads) {
    // A thread has parts of two rows, eight apart, and shares each with three neighbours.
    float highest[2] = {-INFINITY, -INFINITY};
    for (int first_key = 0; first_key < num_keys; first_key += block_keys) {
      const int stage = ring.receive(cursor);
      tile::Accumulator<block_keys> scores;
      tile::start_product_transposed(scores, queries, keys[stage], false);
      tile::finish_product<0>(scores);
      ring.release(stage);
#pragma unroll
      for (int i = 0; i < scores.count; ++i) {
        if (first_key + tile::accumulator_coord(threadIdx.x, i).column >= num_keys) continue;
        highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores.values[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      highest[i] = fmaxf(highest[i], __shfl_xor_sync(0xffffffff, highest[i], 1));
      highest[i] = fmaxf(highest[i], __shfl_xor_sync(0xffffffff, highest[i], 2));
      const tile::Coord at = tile::accumulator_coord(threadIdx.x, 2 * i);
      if (at.column == 0 && first_query + at.row < num_queries) best[first_query + at.row] = highest[i];
    }
  }
}

void require(cudaError_t error) {
  if (error != cudaSuccess) throw tessera::Error(cudaGetErrorString(error));
}

int main() try {
  constexpr int num_queries = 200, num_keys = 1000;
  tile::HostTensor<bf16> queries({num_queries, depth});
  tile::HostTensor<bf16, tile::ColumnMajor> keys({depth, num_keys});
  tile::HostTensor<float> expected({num_queries, 1});
  tile::fill(queries.view(), tile::Gaussian{.seed = 1});
  tile::fill(keys.view(), tile::Gaussian{.seed = 2});

  tile::DeviceTensor device_queries(queries);
  tile::DeviceTensor device_keys(keys);
  tile::DeviceTensor best(expected);
  CUtensorMap query_map, key_map;
  require(tile::encode_tensor_map(
      query_map, tile::matrix_shape(device_queries.view().data, num_queries, depth, depth, block_queries, depth)));
  require(tile::encode_tensor_map(
      key_map, tile::matrix_shape(device_keys.view().data, num_keys, depth, depth, block_keys, depth)));
  constexpr int num_blocks = (num_queries + block_queries - 1) / block_queries;
  best_scores<<<num_blocks, consumer_threads + 32>>>(query_map, key_map, num_queries, num_keys, best.view().data);
  require(cudaGetLastError());

  tile::fill(expected.view(), [&](tile::Coord at, int64_t) {
    float highest = -INFINITY;
    for (int key = 0; key < num_keys; ++key) {
      highest = fmaxf(highest, tile::reference_product<float>(queries.view(), keys.view(), {at.row, key}));
    }
    return highest;
  });
  const auto comparison = tile::compare(best.to_host().view(), expected.view(), {.relative = 1e-5});
  std::printf("largest error: %g\n", comparison.max_error);
  return comparison ? 0 : 1;
} catch (const tessera::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
