// The Hopper GEMM. One warp feeds a ring of stages with TMA; each consumer warpgroup multiplies 64 of the weight's
// rows by the tile's input rows. Blocks are persistent, or, where there are too few tiles to occupy the chip, the
// blocks of a cluster split one tile's depth and add their sums through each other's shared memory, in a fixed order.
#pragma once

#include <algorithm>

#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/epilogue/scales.cuh"
#include "tessera/tile/epilogue/store.cuh"
#include "tessera/tile/gemm/products.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::tile::detail {

struct GemmProblem {
  const void* in = nullptr;  // row-major [out.num_rows][depth], of the product's input type
  int64_t in_stride = 0;
  const float* in_scales = nullptr;  // of 8-bit rows; without them, each has `in_scale`
  float in_scale = 1;
  const void* weight = nullptr;  // zero beyond the depth; not written by the kernel before
  BlockedWeight blocks;
  int32_t depth = 0;
  const int32_t* expert_offsets = nullptr;  // optional: each expert's first row, then the end of the last one's
  GemmOutput out;
};

struct GemmLaunch {
  int num_splits = 1;  // of the depth: at most max_gemm_splits, and at most one for each step; 1 with experts
  int num_sms = 0;
  cudaStream_t stream = nullptr;
  bool overlap = false;
};

// `Product` is one of products.cuh.
template <GemmConfig config, class Product, class Epilogue>
class HopperGemm {
  static constexpr int num_consumers = config.columns / mma_rows;
  static constexpr int consumer_threads = num_consumers * warpgroup_threads;
  static constexpr bool staged = config.rows >= 128;
  static constexpr int chunk_rows = staged ? StagedStore::chunk_rows : std::min(config.rows, 32);
  static constexpr int num_groups = config.rows / 8;  // of four accumulator registers

  using Block = typename Product::Block;
  using InputTile = SharedTile<typename Product::Input, config.rows, Block::format.depth()>;
  static constexpr int num_panels = Block::format.depth() / InputTile::panel_columns;

  struct Stage {
    InputTile in;
    Block blocks[num_consumers];
  };

  struct Unstaged {};
  using Store = std::conditional_t<staged, StagedStore, Unstaged>;

  // A block takes its SM's whole memory. Two blocks of one kernel on an SM would each get half the bandwidth and end
  // late, and the deep ring holds what is fetched while the kernel before ends.
  static constexpr int num_stages =
      (max_shared_bytes - 3072 - (staged ? num_consumers * sizeof(Store) : 0)) / sizeof(Stage);

  struct Shared {
    union {
      Stage stages[num_stages];
      float4 partial_sums[num_groups][consumer_threads];
    };
    Store stores[num_consumers];
    Ring<num_stages> ring;
    ExpertTiles experts;
  };

  static_assert(config.columns % mma_rows == 0, "a tile has 64 columns for each consumer warpgroup");
  static_assert(config.rows % (8 * config.multicast) == 0, "each block loads whole groups of eight input rows");
  static_assert(num_stages >= 3 && sizeof(Shared) <= max_shared_bytes, "this tile is too large for shared memory");

 public:
  // The widest tiles need the producer's registers, and those move only between whole warpgroups.
  static constexpr bool moves_registers = config.rows > 128 || (config.rows == 128 && Block::format.has_group_scales());
  static constexpr int threads = consumer_threads + (moves_registers ? warpgroup_threads : warp_threads);

  struct Parameters {
    CUtensorMap in_map, out_map;
    CUtensorMap edge_map;  // the input again, with a box as tall as the last tile: TMA is slow to fill in zeros
    GemmProblem problem;
    TileOrder order;  // a column of it is `multicast` tiles wide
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
      prefetch_map(p.problem.out.num_rows < config.rows ? p.edge_map : p.in_map);
      shared.ring.init(consumer_threads / warp_threads * config.multicast);
      publish_barriers();
    }
    if constexpr (config.multicast > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
    allow_next_kernel();
    if (has_experts(p) && warp == 0) list_expert_tiles(p, shared.experts);
    __syncthreads();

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
  __device__ static bool has_experts(const Parameters& p) {
    return config.multicast == 1 && p.problem.expert_offsets != nullptr;
  }
  __device__ static int side() { return blockIdx.x % config.multicast; }
  __device__ static Range steps(const Parameters& p) {
    return even_part(p.problem.blocks.num_steps, blockIdx.y, gridDim.y);
  }

  // By one warp. Each lane counts the tiles of some consecutive experts.
  __device__ static void list_expert_tiles(const Parameters& p, ExpertTiles& list) {
    constexpr int each = max_gemm_experts / warp_threads;
    const int first = threadIdx.x * each;
    wait_for_previous_kernel();
    int rows[each + 1], num_tiles = 0;
#pragma unroll
    for (int i = 0; i <= each; ++i) rows[i] = p.problem.expert_offsets[min(first + i, p.problem.blocks.num_experts)];
#pragma unroll
    for (int i = 0; i < each; ++i) num_tiles += ceil_div(rows[i + 1] - rows[i], config.rows);
    int end = num_tiles;
    for (int distance = 1; distance < warp_threads; distance *= 2) {
      const int before = __shfl_up_sync(0xffffffff, end, distance);
      if (threadIdx.x >= distance) end += before;
    }
#pragma unroll
    for (int i = each; i > 0; --i) {
      list.first_rows[first + i] = rows[i], list.first_tile_rows[first + i] = end;
      end -= ceil_div(rows[i] - rows[i - 1], config.rows);
    }
    if (first == 0) list.first_rows[0] = rows[0], list.first_tile_rows[0] = 0;
  }

  template <class Visit>
  __device__ static void for_each_tile(const Parameters& p, const Shared& shared, Visit visit) {
    const int first = blockIdx.x / config.multicast, num_experts = p.problem.blocks.num_experts;
    int num_tiles = p.order.size(), num_workers = gridDim.x / config.multicast;
    if (has_experts(p)) {
      num_tiles = shared.experts.first_tile_rows[num_experts] * p.order.num_columns;
      num_workers = balanced_workers(max(num_tiles, 1), num_workers);
      if (first >= num_workers) return;
    }
    for (int index = first; index < num_tiles; index += num_workers) {
      GemmTile tile;
      if (has_experts(p)) {
        tile = shared.experts.find(index, num_experts, p.order.num_columns, config.rows);
      } else {
        const Coord at = p.order[index];
        tile = {{at.row * config.rows, at.column}, p.problem.out.num_rows};
      }
      tile.origin.column = (tile.origin.column * config.multicast + side()) * config.columns;
      tile.end_row = min(tile.end_row, tile.origin.row + config.rows);
      visit(tile);
    }
  }

  // A warpgroup whose columns lie past the weight's multiplies the last band again, and stores nothing.
  __device__ static int band_of(const Parameters& p, const GemmTile& tile, int consumer) {
    const int num_bands = p.problem.blocks.num_bands;
    return tile.expert * num_bands + min(tile.origin.column / mma_rows + consumer, num_bands - 1);
  }

  __device__ static void produce(const Parameters& p, Shared& shared) {
    const Reuse reuse = p.order.num_rows == 1 ? Reuse::once : Reuse::normal;
    const Range range = steps(p);
    const int block_bytes = BlockFormat{Product::kind, p.problem.blocks.format.scales_per_row}.bytes();
    Cursor<num_stages> cursor;
    bool has_waited = false;

    for_each_tile(p, shared, [&](const GemmTile& tile) {
      // An expert's tile reads on into the next one's rows, unless it is the matrix's last.
      const int rows_left = p.problem.out.num_rows - tile.origin.row, edge_rows = p.problem.out.num_rows % config.rows;
      const bool is_edge = rows_left <= edge_rows;
      const int stage_bytes = num_consumers * block_bytes + (is_edge ? edge_rows : config.rows) * num_panels * 128;
      const char* next_blocks[num_consumers];
#pragma unroll
      for (int i = 0; i < num_consumers; ++i) {
        const int64_t block = int64_t{band_of(p, tile, i)} * p.problem.blocks.num_steps + range.begin;
        next_blocks[i] = static_cast<const char*>(p.problem.weight) + block * block_bytes;
      }

      const auto load_blocks = [&] {
        const int stage = shared.ring.acquire(cursor, stage_bytes);
#pragma unroll
        for (int i = 0; i < num_consumers; ++i) {
          bulk_load(&shared.stages[stage].blocks[i], next_blocks[i], block_bytes, shared.ring.full(stage), reuse);
          next_blocks[i] += block_bytes;
        }
        return stage;
      };
      const auto load_input = [&](int step, int stage) {
        InputTile& in = shared.stages[stage].in;
        Barrier& full = shared.ring.full(stage);
#pragma unroll
        for (int panel = 0; panel < num_panels; ++panel) {
          const int column = (step * num_panels + panel) * 64;
          if (config.multicast > 1 && !is_edge) {
            const int skipped = side() * (config.rows / config.multicast);
            const uint16_t ranks = ((1 << config.multicast) - 1) << (blockIdx.y * config.multicast);
            tma_multicast(in.box(skipped, panel), p.in_map, {column, tile.origin.row + skipped, 0}, full, ranks);
          } else {
            tma_load(in.box(0, panel), is_edge ? p.edge_map : p.in_map, {column, tile.origin.row, 0}, full);
          }
        }
      };

      int step = range.begin;
      if (!has_waited && !has_experts(p)) {
        // Weights do not depend on the kernel before, so they keep the memory bus busy while it ends.
        const int count = min(num_stages, range.end - range.begin);
        for (int stage = 0; stage < count; ++stage) load_blocks();
        wait_for_previous_kernel();
        for (int stage = 0; stage < count; ++stage) load_input(step++, stage);
        has_waited = true;
      }
      for (; step < range.end; ++step) load_input(step, load_blocks());
    });
  }

  // One warpgroup's view of the ring.
  struct Feed {
    Shared& shared;
    int consumer;
    int num_steps;  // of each tile
    int scales_per_row;
    Cursor<num_stages> cursor;

    __device__ int receive() { return shared.ring.receive(cursor); }
    __device__ const Block& block(int stage) const { return shared.stages[stage].blocks[consumer]; }
    __device__ const InputTile& input(int stage) const { return shared.stages[stage].in; }

    __device__ void release(int stage) {
      if constexpr (config.multicast > 1) {
        shared.ring.release_to_peers(stage, blockIdx.y * config.multicast, config.multicast);
      } else {
        shared.ring.release(stage);
      }
    }
  };

  __device__ static TileScales<config.rows> scales_of(const Parameters& p, const GemmTile& tile, int consumer) {
    const GemmProblem& problem = p.problem;
    const char* row_scales = static_cast<const char*>(problem.weight) + problem.blocks.row_scales_offset_bytes();
    return {Block::format.has_row_scales()
                ? reinterpret_cast<const float*>(row_scales) + band_of(p, tile, consumer) * mma_rows
                : nullptr,
            problem.in_scales + tile.origin.row, problem.in_scales != nullptr ? tile.end_row - tile.origin.row : 0,
            problem.in_scale};
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int consumer) {
    const GemmOutput& out = p.problem.out;
    Feed feed{shared, consumer, steps(p).end - steps(p).begin, p.problem.blocks.format.scales_per_row};
    [[maybe_unused]] int store_turn = 0;
    wait_for_previous_kernel();

    for_each_tile(p, shared, [&](GemmTile tile) {
      TileScales<config.rows> scales = scales_of(p, tile, consumer);
      Accumulator<config.rows, typename Product::Sum> sums;
      Product::multiply(sums, feed);
      const auto next_chunk = [&] {
        Accumulator<chunk_rows> chunk = sums.template pop_columns<chunk_rows>();
        if constexpr (sizeof(typename Product::Input) == 1) scales.apply_next(chunk);
        return chunk;
      };
      tile.origin.column += consumer * mma_rows;
      if (gridDim.y > 1) return add_splits(p, shared, next_chunk, tile);

      // In chunks, since the epilogue needs registers of its own; and in a loop, since fetching its code, which runs
      // too seldom to stay in the cache, takes longer than running it.
#pragma unroll 1
      for (; tile.origin.row < tile.end_row; tile.origin.row += chunk_rows) {
        const auto result = apply_epilogue(next_chunk(), tile, out.gated, p.epilogue);
        if constexpr (staged) {
          if (StagedStore::can_store(tile, out)) {
            shared.stores[consumer].store(result, tile, out, p.out_map, 1 + consumer, store_turn);
            continue;
          }
        }
        store_directly(result, out);
      }
    });
    if constexpr (staged) StagedStore::drain();
    // A block may not end while a peer can still read its sums or arrive on its barriers.
    if (gridDim.y > 1 || config.multicast > 1) cluster_arrive_relaxed(), cluster_wait();
  }

  // Every block parks its sums where its stages were, then finishes its share of the groups of eight rows.
  template <class NextChunk>
  __device__ static void add_splits(const Parameters& p, Shared& shared, NextChunk next_chunk, const GemmTile& tile) {
    sync_threads(1 + num_consumers, consumer_threads);
#pragma unroll
    for (int first = 0; first < num_groups; first += chunk_rows / 8) {
      const Accumulator<chunk_rows> chunk = next_chunk();
#pragma unroll
      for (int group = 0; group < chunk_rows / 8; ++group) {
        const float* v = chunk.values + 4 * group;
        shared.partial_sums[first + group][threadIdx.x] = {v[0], v[1], v[2], v[3]};
      }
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
      const GemmTile share{{tile.origin.row + 8 * first, tile.origin.column}, tile.end_row};
      store_directly(apply_epilogue(total, share, p.problem.out.gated, p.epilogue), p.problem.out);
    }
  }
};

template <class Gemm>
__global__ void __launch_bounds__(Gemm::threads, 1)
    hopper_gemm(const __grid_constant__ typename Gemm::Parameters parameters) {
  Gemm::run_block(parameters);
}

template <GemmConfig config, class Product, class Epilogue>
cudaError_t HopperGemm<config, Product, Epilogue>::run(const GemmProblem& problem, const Epilogue& epilogue,
                                                       const GemmLaunch& how) {
  const GemmOutput& out = problem.out;
  const BlockedWeight& blocks = problem.blocks;
  const bool has_experts = problem.expert_offsets != nullptr;
  Parameters p{
      .problem = problem,
      .order = {ceil_div(out.num_rows, config.rows), ceil_div(blocks.num_bands, num_consumers * config.multicast)},
      .epilogue = epilogue};
  if (blocks.format.kind != Product::kind || blocks.num_experts > max_gemm_experts ||
      how.num_splits > blocks.num_steps || how.num_splits * config.multicast > (has_experts ? 1 : max_gemm_splits)) {
    return cudaErrorInvalidValue;
  }

  const auto in_shape = [&](int box_rows) {
    constexpr int per_pair = 2 / sizeof(typename Product::Input);
    return matrix_shape(problem.in, out.num_rows, problem.depth / per_pair, problem.in_stride / per_pair, box_rows, 64);
  };
  cudaError_t status = encode_tensor_map(p.in_map, in_shape(config.rows / config.multicast));
  if (const int edge_rows = out.num_rows % config.rows; status == cudaSuccess && edge_rows > 0) {
    status = encode_tensor_map(p.edge_map, in_shape(edge_rows));
  }
  if (status == cudaSuccess && staged && out.type != OutputType::fp32 && out.data != nullptr) {
    status = encode_tensor_map(p.out_map, matrix_shape(out.data, out.num_rows, out.num_columns, out.stride,
                                                       StagedStore::chunk_rows, out.gated ? 32 : 64));
  }
  if (status != cudaSuccess) return status;

  const int num_workers = has_experts          ? how.num_sms
                          : how.num_splits > 1 ? p.order.size()
                                               : balanced_workers(p.order.size(), how.num_sms / config.multicast);
  return launch(hopper_gemm<HopperGemm>,
                {.grid = dim3(num_workers * config.multicast, how.num_splits),
                 .threads = threads,
                 .shared_bytes = sizeof(Shared),
                 .cluster = dim3(config.multicast, how.num_splits),
                 .stream = how.stream,
                 .overlap = how.overlap},
                p);
}

template <GemmConfig config, class Product, class Epilogue>
cudaError_t HopperGemm<config, Product, Epilogue>::count_clusters(int size, int& count) {
  return max_active_clusters(
      hopper_gemm<HopperGemm>,
      {.grid = dim3(1, size), .threads = threads, .shared_bytes = sizeof(Shared), .cluster = dim3(1, size)}, count);
}

}  // namespace tessera::tile::detail
