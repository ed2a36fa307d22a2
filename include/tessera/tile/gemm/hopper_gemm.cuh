// The Hopper GEMM. One warp feeds a ring of stages with TMA; each consumer warpgroup multiplies 64 of the weight's
// rows by the tile's input rows. Blocks are persistent, or, where there are too few tiles to occupy the chip, the
// blocks of a cluster split one tile's depth and add their sums through each other's shared memory, in a fixed order.
#pragma once

#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/epilogue/store.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::tile::detail {

struct GemmProblem {
  const void* in = nullptr;  // row-major [out.num_rows][depth]
  int64_t in_stride = 0;
  const void* weight = nullptr;  // PackedWeightLayout, zero beyond the depth; not written by the kernel before
  int32_t num_weight_rows = 0;
  int32_t depth = 0;
  GemmOutput out;
};

struct GemmLaunch {
  int num_splits = 1;  // of the depth: at most max_gemm_splits, and at most one for each stage's worth
  int num_sms = 0;
  cudaStream_t stream = nullptr;
  bool overlap = false;
};

template <GemmConfig config, Half T, class Epilogue>
class HopperGemm {
  static constexpr int num_consumers = config.columns / mma_rows;
  static constexpr int consumer_threads = num_consumers * warpgroup_threads;
  static constexpr bool staged = config.rows >= 128;
  static constexpr int num_groups = config.rows / 8;  // of four accumulator registers

  struct Stage {
    SharedTile<T, mma_rows, gemm_depth> weight[num_consumers];
    SharedTile<T, config.rows, gemm_depth> in;
  };

  struct Unstaged {};
  using Store = std::conditional_t<staged, StagedStore<T>, Unstaged>;

  // A block takes its SM's whole memory. Two blocks of one kernel on an SM would each get half the bandwidth and end
  // late, and the deep ring holds what is fetched while the kernel before ends.
  static constexpr int num_stages = (max_shared_bytes - 1024 - num_consumers * sizeof(Store)) / sizeof(Stage);

  struct Shared {
    union {
      Stage stages[num_stages];
      float4 partial_sums[num_groups][consumer_threads];
    };
    Store stores[num_consumers];
    Ring<num_stages> ring;
  };

  static_assert(config.columns % mma_rows == 0, "a tile has 64 columns for each consumer warpgroup");
  static_assert(config.rows % (8 * config.multicast) == 0, "each block loads whole groups of eight input rows");
  static_assert(num_stages >= 2 && sizeof(Shared) <= max_shared_bytes, "this tile is too large for shared memory");

 public:
  // The widest tiles need the producer's registers, and those move only between whole warpgroups.
  static constexpr bool moves_registers = config.rows > 128;
  static constexpr int threads = consumer_threads + (moves_registers ? warpgroup_threads : warp_threads);

  struct Parameters {
    CUtensorMap weight_map, in_map, out_map;
    CUtensorMap edge_map;  // the input again, with a box as tall as the last tile: TMA is slow to fill in zeros
    GemmOutput out;
    TileOrder order;  // a column of it is `multicast` tiles wide
    int32_t num_steps;
    Epilogue epilogue;
  };

  static cudaError_t run(const GemmProblem& problem, const Epilogue& epilogue, const GemmLaunch& how);

  // How many clusters of `size` blocks the chip runs at once. Its SMs come in unequal groups, which no cluster spans.
  static cudaError_t count_clusters(int size, int& count);

  // The grid is (workers * multicast, splits), in clusters of (multicast, splits).
  __device__ static void run_block(const Parameters& p) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = warp_index();

    if (threadIdx.x == consumer_threads) {
      prefetch_map(p.weight_map);
      prefetch_map(p.out.num_rows < config.rows ? p.edge_map : p.in_map);
      shared.ring.init(consumer_threads / warp_threads * config.multicast);
      publish_barriers();
    }
    if constexpr (config.multicast > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
    __syncthreads();
    allow_next_kernel();

    if (warp >= consumer_threads / warp_threads) {
      if constexpr (moves_registers) shrink_registers<40>();
      if (warp == consumer_threads / warp_threads && elect_one()) produce(p, shared);
      __syncwarp();
      if (gridDim.y > 1) cluster_arrive_relaxed(), cluster_wait();
      if (gridDim.y > 1 || config.multicast > 1) cluster_arrive_relaxed(), cluster_wait();
    } else {
      if constexpr (moves_registers) grow_registers<232>();
      consume(p, shared, warp / 4);
    }
  }

 private:
  __device__ static int first_tile() { return blockIdx.x / config.multicast; }
  __device__ static int tile_stride() { return gridDim.x / config.multicast; }
  __device__ static int side() { return blockIdx.x % config.multicast; }
  __device__ static Range steps(const Parameters& p) { return even_part(p.num_steps, blockIdx.y, gridDim.y); }

  __device__ static Coord origin_of(const Parameters& p, int tile) {
    const Coord at = p.order[tile];
    return {at.row * config.rows, (at.column * config.multicast + side()) * config.columns};
  }

  __device__ static void produce(const Parameters& p, Shared& shared) {
    const Reuse reuse = p.order.num_rows == 1 ? Reuse::once : Reuse::normal;
    const auto [begin, end] = steps(p);
    Cursor<num_stages> cursor;
    Coord origin = origin_of(p, first_tile());

    const auto weight_box = [&](int step) { return int3{0, step * mma_rows, origin.column / mma_rows}; };
    const auto num_rows = [&] { return min(config.rows, p.out.num_rows - origin.row); };
    const auto load_weight = [&](int step) {
      const int stage = shared.ring.acquire(cursor, (config.columns + num_rows()) * gemm_depth * sizeof(T));
      tma_load(shared.stages[stage].weight, p.weight_map, weight_box(step), shared.ring.full(stage), reuse);
      return stage;
    };
    const auto load_input = [&](int step, int stage) {
      auto& in = shared.stages[stage].in;
      Barrier& full = shared.ring.full(stage);
      if (num_rows() < config.rows) {
        tma_load(&in, p.edge_map, {step * gemm_depth, origin.row, 0}, full);
      } else if constexpr (config.multicast > 1) {
        const int skipped = side() * (config.rows / config.multicast);
        const uint16_t ranks = ((1 << config.multicast) - 1) << (blockIdx.y * config.multicast);
        tma_multicast(in.box(skipped, 0), p.in_map, {step * gemm_depth, origin.row + skipped, 0}, full, ranks);
      } else {
        tma_load(&in, p.in_map, {step * gemm_depth, origin.row, 0}, full);
      }
    };

    // Weights do not depend on the kernel before, so they keep the memory bus busy while it ends.
    const int primed = min(begin + num_stages, end);
    for (int step = begin; step < primed; ++step) load_weight(step);
    wait_for_previous_kernel();
    for (int step = begin; step < primed; ++step) load_input(step, step - begin);

    for (int tile = first_tile(), step = primed; tile < p.order.size(); tile += tile_stride(), step = begin) {
      origin = origin_of(p, tile);
      for (; step < end; ++step) load_input(step, load_weight(step));
    }
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int consumer) {
    const auto [begin, end] = steps(p);
    const auto release = [&](int stage) {
      if constexpr (config.multicast > 1) {
        shared.ring.release_to_peers(stage, blockIdx.y * config.multicast, config.multicast);
      } else {
        shared.ring.release(stage);
      }
    };
    Cursor<num_stages> cursor;
    [[maybe_unused]] int store_turn = 0;

    for (int tile = first_tile(); tile < p.order.size(); tile += tile_stride()) {
      Accumulator<config.rows> sums;
      int previous = 0;
      for (int step = begin; step < end; ++step) {
        const int stage = shared.ring.receive(cursor);
        start_product_transposed(sums, shared.stages[stage].weight[consumer], shared.stages[stage].in, step > begin);
        if constexpr (staged) {
          // Tensor cores are the limit: keep one product queued behind the one that runs.
          wgmma_wait<1>();
          if (step > begin) release(previous);
          previous = stage;
        } else {
          // Memory is the limit: hand the stage back at once.
          wgmma_wait<0>();
          release(stage);
        }
      }
      finish_product<0>(sums);
      if constexpr (staged) release(previous);

      Coord origin = origin_of(p, tile);
      origin.column += consumer * mma_rows;
      if (gridDim.y > 1) return add_splits(p, shared, sums, origin);

      // In chunks, since the epilogue needs registers of its own; and in a loop, since fetching its code, which runs
      // too seldom to stay in the cache, takes longer than running it.
      constexpr int chunk = staged ? StagedStore<T>::chunk_rows : config.rows;
      const int end_row = min(origin.row + config.rows, p.out.num_rows);
#pragma unroll 1
      for (; origin.row < end_row; origin.row += chunk) {
        const auto result = apply_epilogue(sums.template pop_columns<chunk>(), origin, p.out.gated, p.epilogue);
        if constexpr (staged) {
          if (!p.out.is_fp32) {
            shared.stores[consumer].store(result, origin, p.out_map, 1 + consumer, store_turn);
            continue;
          }
        }
        store_directly<T>(result, origin.row, p.out);
      }
    }
    if constexpr (staged) StagedStore<T>::drain();
    // A block may not end while a peer can still arrive on its barriers.
    if constexpr (config.multicast > 1) cluster_arrive_relaxed(), cluster_wait();
  }

  // Every block parks its sums where its stages were, then finishes its share of the groups of eight rows.
  __device__ static void add_splits(const Parameters& p, Shared& shared, const Accumulator<config.rows>& sums,
                                    Coord origin) {
    sync_threads(1 + num_consumers, consumer_threads);
#pragma unroll
    for (int group = 0; group < num_groups; ++group) {
      const float* v = sums.values + 4 * group;
      shared.partial_sums[group][threadIdx.x] = {v[0], v[1], v[2], v[3]};
    }
    cluster_arrive();
    cluster_wait();

    // Several groups at a time, so that their reads are in flight together.
    constexpr int batch = num_groups >= 16 ? 4 : num_groups >= 8 ? 2 : 1;
    const int num_splits = gridDim.y;
    for (int first = blockIdx.y * batch; first < num_groups; first += num_splits * batch) {
      Accumulator<8 * batch> total{};
#pragma unroll 4
      for (int split = 0; split < num_splits; ++split) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const float4 part =
              load_from_peer(&shared.partial_sums[first + i][threadIdx.x], split * config.multicast + side());
          float* v = total.values + 4 * i;
          v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
        }
      }
      store_directly<T>(apply_epilogue(total, origin, p.out.gated, p.epilogue), origin.row + 8 * first, p.out);
    }
    cluster_arrive_relaxed();
    cluster_wait();
  }
};

template <class Gemm>
__global__ void __launch_bounds__(Gemm::threads, 1)
    hopper_gemm(const __grid_constant__ typename Gemm::Parameters parameters) {
  Gemm::run_block(parameters);
}

template <GemmConfig config, Half T, class Epilogue>
cudaError_t HopperGemm<config, T, Epilogue>::run(const GemmProblem& problem, const Epilogue& epilogue,
                                                 const GemmLaunch& how) {
  const GemmOutput& out = problem.out;
  Parameters p{.out = out,
               .order = {ceil_div(out.num_rows, config.rows),
                         ceil_div(problem.num_weight_rows, config.columns * config.multicast)},
               .num_steps = ceil_div(problem.depth, gemm_depth),
               .epilogue = epilogue};
  if (how.num_splits > p.num_steps || how.num_splits * config.multicast > max_gemm_splits) return cudaErrorInvalidValue;

  const int64_t band_rows = int64_t{p.num_steps} * mma_rows;
  cudaError_t status = encode_tensor_map(p.weight_map, {problem.weight,
                                                        {gemm_depth, band_rows, ceil_div(problem.num_weight_rows, 64)},
                                                        {gemm_depth, band_rows * gemm_depth},
                                                        {gemm_depth, mma_rows, num_consumers}});
  if (status != cudaSuccess) return status;
  status = encode_tensor_map(p.in_map, matrix_shape(problem.in, out.num_rows, problem.depth, problem.in_stride,
                                                    config.rows / config.multicast, gemm_depth));
  if (const int edge_rows = out.num_rows % config.rows; status == cudaSuccess && edge_rows > 0) {
    status = encode_tensor_map(
        p.edge_map, matrix_shape(problem.in, out.num_rows, problem.depth, problem.in_stride, edge_rows, gemm_depth));
  }
  if (status == cudaSuccess && staged && !out.is_fp32) {
    status = encode_tensor_map(p.out_map, matrix_shape(out.data, out.num_rows, out.num_columns, out.stride,
                                                       StagedStore<T>::chunk_rows, out.gated ? 32 : 64));
  }
  if (status != cudaSuccess) return status;

  const int num_workers =
      how.num_splits > 1 ? p.order.size() : balanced_workers(p.order.size(), how.num_sms / config.multicast);
  return launch(hopper_gemm<HopperGemm>,
                {.grid = dim3(num_workers * config.multicast, how.num_splits),
                 .threads = threads,
                 .shared_bytes = sizeof(Shared),
                 .cluster = dim3(config.multicast, how.num_splits),
                 .stream = how.stream,
                 .overlap = how.overlap},
                p);
}

template <GemmConfig config, Half T, class Epilogue>
cudaError_t HopperGemm<config, T, Epilogue>::count_clusters(int size, int& count) {
  return max_active_clusters(
      hopper_gemm<HopperGemm>,
      {.grid = dim3(1, size), .threads = threads, .shared_bytes = sizeof(Shared), .cluster = dim3(1, size)}, count);
}

}  // namespace tessera::tile::detail
