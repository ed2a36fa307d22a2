// The Hopper GEMM. Two warps feed a ring of stages with TMA, one with weights and one with inputs; each consumer
// warpgroup multiplies 64 of the weight's rows by the tile's input rows. Blocks are persistent, or, where there are too
// few tiles to occupy the chip, the blocks of a cluster split one tile's depth and add their sums through each other's
// shared memory, in a fixed order.
#pragma once

#include <algorithm>

#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/epilogue/store.cuh"
#include "tessera/tile/epilogue/terms.cuh"
#include "tessera/tile/gemm/expert_tiles.cuh"
#include "tessera/tile/gemm/products.cuh"
#include "tessera/tile/gemm/split_sums.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::tile::detail {

struct GemmProblem {
  const void* in = nullptr;  // row-major [out.num_rows][depth], of the product's input type
  int64_t in_stride = 0;
  const void* weight = nullptr;  // zero beyond the depth; not written by the kernel before
  BlockedWeight blocks;
  int32_t depth = 0;
  const int32_t* expert_offsets = nullptr;  // optional: each expert's first row, then the end of the last one's
  GemmTerms terms;
  GemmOutput out;
};

struct GemmLaunch {
  int num_splits =
      1;  // of the depth: at most max_gemm_splits, and at most one for each step; 1 with experts or multicast
  int num_sms = 0;
  cudaStream_t stream = nullptr;
  bool overlap = false;
  // Until its first inputs are in, the chip fetches no more weights than this in a cycle; 0 is no limit. Asking for
  // more than memory can give builds queues, in which those inputs, and every access of the kernel before, wait for
  // microseconds.
  float early_bytes_per_cycle = 0;
};

// `Product` is one of products.cuh, and `Epilogue` a RareThenCommon.
template <GemmConfig config, class Product, class Epilogue>
class HopperGemm {
  static constexpr int num_consumers = config.columns / mma_rows;
  static constexpr int consumer_threads = num_consumers * warpgroup_threads;
  static constexpr bool staged = config.rows >= 128;
  static constexpr int direct_rows = std::min(config.rows, 32);
  static constexpr int chunk_rows = staged ? StagedStore::chunk_rows : direct_rows;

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
      SplitSums<config.rows, chunk_rows, consumer_threads> split_sums;
    };
    Store stores[num_consumers];
    Ring<num_stages> ring;
    Barrier parts_arrived;
    ExpertTiles experts;
  };

  static_assert(config.columns % mma_rows == 0, "a tile has 64 columns for each consumer warpgroup");
  static_assert(config.rows % (8 * config.multicast) == 0, "each block loads whole groups of eight input rows");
  static_assert(num_stages >= 3 && sizeof(Shared) <= max_shared_bytes, "this tile is too large for shared memory");

 public:
  // The widest tiles need the producer's registers, and those move only between whole warpgroups.
  static constexpr bool moves_registers = staged && num_consumers > 1;
  static constexpr int threads = consumer_threads + (moves_registers ? warpgroup_threads : 2 * warp_threads);

  struct Parameters {
    TileOrder order;                           // a column of it is `multicast` tiles wide
    int16_t first_steps[max_gemm_splits + 1];  // of each split
    int32_t early_step_cycles;
    GemmProblem problem;
    Epilogue epilogue;
    CUtensorMap in_map, out_map;
    CUtensorMap edge_map;  // the input again, with a box as tall as the last tile: TMA is slow to fill in zeros
  };

  static cudaError_t run(const GemmProblem& problem, const Epilogue& epilogue, const GemmLaunch& how);

  // How many clusters of `size` blocks the chip runs at once. Its SMs come in unequal groups, which no cluster spans.
  static cudaError_t count_clusters(int size, int& count);

  // The grid is (workers * multicast, splits), in clusters of (multicast, splits).
  __device__ static void run_block(const Parameters& p) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();

    constexpr int weight_warp = consumer_threads / warp_threads;
    allow_next_kernel();

    // Weights do not depend on the kernel before, so they keep the memory bus busy while it ends. Their warp waits for
    // nobody, if it can help it.
    if (warp == weight_warp) {
      if (elect_one()) {
        shared.ring.init(consumer_threads / warp_threads * config.multicast);
        shared.parts_arrived.init(1);
        publish_barriers();
      }
      __syncwarp();
      arrive_threads(0, threads);
    } else {
      if (threadIdx.x == threads - 1) prefetch_map(p.problem.out.num_rows < config.rows ? p.edge_map : p.in_map);
      sync_threads(0, threads);
    }
    if constexpr (config.multicast > 1) cluster_arrive_relaxed(), cluster_wait();

    if (warp >= weight_warp) {
      if constexpr (moves_registers) shrink_registers<40>();
      // Twice over, so that a plain product's first loads follow no jump.
      if (!has_experts(p)) {
        if (warp == weight_warp && elect_one()) load_weights(p, shared, false);
        if (warp == weight_warp + 1 && elect_one()) load_inputs(p, shared, false);
      } else {
        wait_for_expert_tiles(p, shared, warp == weight_warp);
        if (warp == weight_warp && elect_one()) load_weights(p, shared, true);
        if (warp == weight_warp + 1 && elect_one()) load_inputs(p, shared, true);
      }
      __syncwarp();
      if (gridDim.y > 1 || config.multicast > 1) cluster_arrive_relaxed(), cluster_wait();
    } else {
      if constexpr (moves_registers) grow_registers<232>();
      if (has_experts(p)) wait_for_expert_tiles(p, shared, false);
      consume(p, shared, warp / 4);
    }
  }

 private:
  __device__ static bool has_experts(const Parameters& p) {
    return config.multicast == 1 && p.problem.expert_offsets != nullptr;
  }
  __device__ static int side() { return blockIdx.x % config.multicast; }
  __device__ static Range steps(const Parameters& p) {
    return {p.first_steps[blockIdx.y], p.first_steps[blockIdx.y + 1]};
  }

  __device__ static void wait_for_expert_tiles(const Parameters& p, Shared& shared, bool makes_them) {
    __syncwarp();
    if (makes_them)
      list_expert_tiles<config.rows>(p.problem.expert_offsets, p.problem.blocks.num_experts, shared.experts);
    meet_threads(1 + num_consumers, threads);
  }

  template <class Visit>
  __device__ static void for_each_tile(const Parameters& p, const Shared& shared, bool experts, Visit visit) {
    const int first = blockIdx.x / config.multicast, num_experts = p.problem.blocks.num_experts;
    int num_tiles = p.order.size(), num_workers = gridDim.x / config.multicast;
    if (experts) {
      num_tiles = shared.experts.first_tile_rows[num_experts] * p.order.num_columns;
      num_workers = balanced_workers(max(num_tiles, 1), num_workers);
      if (first >= num_workers) return;
    }
    for (int index = first; index < num_tiles; index += num_workers) {
      GemmTile tile;
      if (experts) {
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

  // An expert's tile reads on into the next one's rows, unless it is the matrix's last.
  __device__ static int rows_to_load(const Parameters& p, const GemmTile& tile) {
    const int edge_rows = p.problem.out.num_rows % config.rows;
    return p.problem.out.num_rows - tile.origin.row <= edge_rows ? edge_rows : config.rows;
  }

  // This warp announces the input's bytes too.
  __device__ static void load_weights(const Parameters& p, Shared& shared, bool experts) {
    const Reuse reuse = p.order.num_rows <= 2 ? Reuse::once : Reuse::normal;
    const Range range = steps(p);
    const int block_bytes = BlockFormat{Product::kind, p.problem.blocks.format.scales_per_row}.bytes();
    Cursor<num_stages> cursor;
    bool is_early = p.early_step_cycles > 0;
    uint32_t due = clock();
    for_each_tile(p, shared, experts, [&](const GemmTile& tile) {
      const int stage_bytes = num_consumers * block_bytes + rows_to_load(p, tile) * num_panels * 128;
      const char* next_blocks[num_consumers];
#pragma unroll
      for (int i = 0; i < num_consumers; ++i) {
        const int64_t block = int64_t{band_of(p, tile, i)} * p.problem.blocks.num_steps + range.begin;
        next_blocks[i] = static_cast<const char*>(p.problem.weight) + block * block_bytes;
      }
#pragma unroll 1
      for (int step = range.begin; step < range.end; ++step) {
        const int stage = shared.ring.acquire(cursor, stage_bytes);
#pragma unroll
        for (int i = 0; i < num_consumers; ++i) {
          bulk_load(&shared.stages[stage].blocks[i], next_blocks[i], block_bytes, shared.ring.full(stage), reuse);
          next_blocks[i] += block_bytes;
        }
        due += p.early_step_cycles;
        while (is_early) {
          is_early = !shared.ring.full(0).has_ended(0);
          if (static_cast<int32_t>(static_cast<uint32_t>(clock()) - due) >= 0) break;
        }
      }
    });
  }

  __device__ static void load_inputs(const Parameters& p, Shared& shared, bool experts) {
    const Range range = steps(p);
    Cursor<num_stages> cursor;
    for_each_tile(p, shared, experts, [&](const GemmTile& tile) {
      const bool is_edge = rows_to_load(p, tile) < config.rows;
      wait_for_previous_kernel();
#pragma unroll 1
      for (int step = range.begin; step < range.end; ++step) {
        const int stage = shared.ring.wait_until_free(cursor);
        InputTile& in = shared.stages[stage].in;
        Barrier& full = shared.ring.full(stage);
#pragma unroll
        for (int panel = 0; panel < num_panels; ++panel) {
          const int column = (step * num_panels + panel) * 64;
          if (config.multicast > 1 && !is_edge) {
            const int skipped = side() * (config.rows / config.multicast);
            tma_multicast(in.box(skipped, panel), p.in_map, {column, tile.origin.row + skipped, 0}, full,
                          (1 << config.multicast) - 1);
          } else {
            tma_load(in.box(0, panel), is_edge ? p.edge_map : p.in_map, {column, tile.origin.row, 0}, full);
          }
        }
      }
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
        shared.ring.release_to_peers(stage, 0, config.multicast);
      } else {
        shared.ring.release(stage);
      }
    }
  };

  __device__ static const float* weight_scales(const Parameters& p, const GemmTile& tile) {
    if (!Block::format.has_row_scales()) return nullptr;
    const BlockedWeight blocks{Block::format, p.problem.blocks.num_bands, p.problem.blocks.num_steps,
                               p.problem.blocks.num_experts};
    const char* all = static_cast<const char*>(p.problem.weight) + blocks.row_scales_offset_bytes();
    return reinterpret_cast<const float*>(all) + band_of(p, tile, 0) * mma_rows;
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int consumer) {
    const GemmOutput& out = p.problem.out;
    Feed feed{shared, consumer, steps(p).end - steps(p).begin, p.problem.blocks.format.scales_per_row};
    [[maybe_unused]] int store_turn = 0;

    for_each_tile(p, shared, has_experts(p), [&](GemmTile tile) {
      tile.origin.column += consumer * mma_rows;
      wait_for_previous_kernel();
      const TileTerms<config.rows, Product> terms(p.problem.terms, tile, weight_scales(p, tile), out.gated,
                                                  p.problem.terms.bias != nullptr && blockIdx.y == 0);
      Accumulator<config.rows, typename Product::Sum> sums;
      Product::multiply(sums, feed);

      // In chunks, since the epilogue needs registers of its own; and in a loop, since fetching its code, which runs
      // too seldom to stay in the cache, takes longer than running it.
      const int first_row = tile.origin.row;
      const auto chunk = [&](int row) { return terms.template apply<chunk_rows>(sums, row - first_row); };
      if (config.multicast == 1 && gridDim.y > 1)
        return shared.split_sums.finish(shared.parts_arrived, chunk, tile, p.epilogue, out);
      if (!p.epilogue.needs_rare && (staged ? StagedStore::can_store(out, has_experts(p)) : out.is_only_halves())) {
#pragma unroll 1
        do {
          const auto result = apply_epilogue(chunk(tile.origin.row), tile, out.gated, p.epilogue.common);
          if constexpr (staged) {
            shared.stores[consumer].store(result, tile, out, p.out_map, 1 + consumer, store_turn);
          } else {
            store_halves(result, out);
          }
        } while ((tile.origin.row += chunk_rows) < tile.end_row);
      } else {
#pragma unroll 1
        do {
          store_directly(apply_epilogue(terms.template apply<direct_rows>(sums, tile.origin.row - first_row), tile,
                                        out.gated, p.epilogue),
                         out);
        } while ((tile.origin.row += direct_rows) < tile.end_row);
      }
    });
    if constexpr (staged) StagedStore::drain();
    // A block may not end while a peer can still arrive on its barriers.
    if constexpr (config.multicast > 1) cluster_arrive_relaxed(), cluster_wait();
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
      .order = {ceil_div(out.num_rows, config.rows), ceil_div(blocks.num_bands, num_consumers * config.multicast)},
      .problem = problem,
      .epilogue = epilogue};
  if (blocks.format.kind != Product::kind || blocks.num_experts > max_gemm_experts ||
      how.num_splits > blocks.num_steps ||
      how.num_splits > (has_experts || config.multicast > 1 ? 1 : max_gemm_splits) ||
      (has_experts && config.multicast > 1)) {
    return cudaErrorInvalidValue;
  }

  for (int split = 0; split < how.num_splits; ++split) {
    p.first_steps[split + 1] = static_cast<int16_t>(even_part(blocks.num_steps, split, how.num_splits).end);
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
  if (how.overlap && how.early_bytes_per_cycle > 0) {
    const int num_blocks = std::min(num_workers * config.multicast * how.num_splits, how.num_sms);
    const int num_sharing = has_experts ? 1 : std::min(p.order.num_rows, p.order.band_rows);
    p.early_step_cycles = num_blocks / num_sharing * num_consumers * blocks.format.bytes() / how.early_bytes_per_cycle;
  }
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
