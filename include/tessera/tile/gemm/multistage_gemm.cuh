// The GEMM without TMA, for any operands. Every warp both loads and multiplies: steps of the depth pass through a few
// stages of shared memory, and slices of a step through two sets of registers. The `Core` does the arithmetic: it is
// an MmaCore, a WmmaCore or a SimtCore.
#pragma once

#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/epilogue/finish.cuh"
#include "tessera/tile/gemm/stage_loader.cuh"

namespace tessera::tile::detail {

// `Source` is a Batch or Groups. With no `stages`, the chip's shared memory decides.
template <Coord tile, int stages, int warps, class Core, class Source, class Output>
struct MultistageGemm {
  using A = typename Core::OperandA;
  using B = typename Core::OperandB;
  using Ops = typename Source::Operands;
  using Chunk = SumChunk<typename Output::Sum>;

  static constexpr int tile_rows = tile.row, tile_columns = tile.column, step_depth = A::Stage::depth;
  static constexpr int num_warps = warps, threads = num_warps * warp_threads;
  static constexpr int stage_bytes = A::bytes + B::bytes, first_arch = Core::first_arch;
  static constexpr int down = WarpGrid{tile, warps}.warp_tile().row / chunk_rows;
  static constexpr int across = WarpGrid{tile, warps}.warp_tile().column / chunk_columns;

  struct Parameters {
    Source source;
    Output output;
    GemmSchedule schedule;  // of a batch
    int num_stages;
  };

  // Blocks of four warps leave room for a second, if three stages each allow it.
  TESSERA_HOST_DEVICE static constexpr int stages_for(int shared_bytes) {
    const int halved = (shared_bytes - 1024) / 2 / stage_bytes;
    const int fitting = warps == 4 && halved >= 3 ? halved : shared_bytes / stage_bytes;
    return stages != 0 ? stages : fitting < max_async_stages ? fitting : max_async_stages;
  }

  __device__ static void run_block(const Parameters& p) {
    if constexpr (Source::is_grouped) {
      // The groups' tiles, laid end to end, are dealt in turn.
      int32_t index = blockIdx.x;
      for (int32_t group = 0; group < p.source.count; ++group) {
        for (;; index += gridDim.x) {
          const Ops ops = p.source[group];
          if (volume(ops.extent) == 0) break;
          const auto schedule = GemmSchedule::of(ops.extent, max(ops.depth, 0), {tile_rows, tile_columns}, step_depth);
          if (index >= schedule.size()) {
            index -= schedule.size();
            break;
          }
          GemmWork work = schedule[index];
          work.batch = group;
          run_work(p, work);
          __syncthreads();
        }
      }
    } else {
      run_work(p, p.schedule[blockIdx.x]);
    }
  }

  __device__ static void run_work(const Parameters& p, const GemmWork& work) {
    extern __shared__ __align__(1024) unsigned char shared[];
    const int warp = warp_index();
    const Coord corner = WarpGrid{{tile_rows, tile_columns}, warps}.origin(warp);
    Core core(corner);
    multiply(core, p.source[work.batch], work, shared, p.num_stages);

    wait_for_stages(0);
    __syncthreads();
    Chunk& chunk = reinterpret_cast<Chunk*>(shared)[warp];
    p.output.template store_chunks<down, across>(p.source[work.batch], work.origin + corner, work.split, chunk,
                                                 [&](int index) { core.put(chunk, index); });
  }

  __device__ static void multiply(Core& core, const Ops& ops, const GemmWork& work, unsigned char* shared,
                                  int num_stages) {
    const Range depth{work.steps.begin * step_depth, min(work.steps.end * step_depth, ops.depth)};
    StageLoader<A, threads, Core::wants_vectors, decltype(ops.a)> a(ops.a, work.origin.row, ops.extent.row, depth);
    StageLoader<B, threads, Core::wants_vectors, decltype(ops.b)> b(ops.b, work.origin.column, ops.extent.column,
                                                                    depth);
    const int num_steps = work.steps.end - work.steps.begin;
    if constexpr (decltype(a)::may_copy && decltype(b)::may_copy) {
      if (a.can_copy() && b.can_copy()) return multiply_copied(core, a, b, num_steps, shared, num_stages);
    }

    // Gathering waits for its loads, so there is little to overlap: this loop is written to be short.
#pragma unroll 1
    for (int step = -1; step < num_steps; ++step) {
      unsigned char *now = shared + (step & 1) * stage_bytes, *next = shared + (~step & 1) * stage_bytes;
      if (step + 1 < num_steps) a.load(next), b.load(next + A::bytes), commit_stage();
#pragma unroll 1
      for (int slice = 0; slice < (step < 0 ? 0 : Core::num_slices); ++slice) {
        typename Core::Fragments fragments;
        core.load(fragments, now, now + A::bytes, slice);
        core.multiply(fragments);
      }
      wait_for_stages(0);
      __syncthreads();
    }
  }

  template <class LoaderA, class LoaderB>
  __device__ static void multiply_copied(Core& core, LoaderA& a, LoaderB& b, int num_steps, unsigned char* shared,
                                         int num_stages) {
    unsigned char *reading = shared, *writing = shared, *const last = shared + (num_stages - 1) * stage_bytes;
    // A constant spares each step a branch. Code for sm_90a runs on no chip with another amount of shared memory.
    const int pending = (stages != 0 || compiled_for_wgmma ? stages_for(max_shared_bytes) : num_stages) - 2;
    const auto load_part = [&](int part, int num_parts) {
      a.copy(writing, part, num_parts);
      b.copy(writing + A::bytes, part, num_parts);
      if (part == num_parts - 1) commit_stage();
    };

#pragma unroll 1
    for (; writing < last; writing += stage_bytes) load_part(0, 1);
    wait_for_stages(pending);
    __syncthreads();
    typename Core::Fragments fragments[2];
    core.load(fragments[0], shared, shared + A::bytes, 0);

#pragma unroll 1
    for (int step = 0; step < num_steps; ++step) {
#pragma unroll
      for (int slice = 0; slice < Core::num_slices; ++slice) {
        if (slice < Core::num_slices - 1) {
          load_part(slice, Core::num_slices - 1);
        } else {
          // The last slice is in registers, so this stage is free once every warp is here.
          wait_for_stages(pending);
          __syncthreads();
          writing = reading;
          reading = reading == last ? shared : reading + stage_bytes;
        }
        core.load(fragments[(slice + 1) % 2], reading, reading + A::bytes, (slice + 1) % Core::num_slices);
        core.multiply(fragments[slice % 2]);
        // Keeps the assembler from mixing the slices, which costs tensor cores 3% on an H100.
        if constexpr (Core::first_arch >= 800) __syncwarp();
      }
    }
  }

  __device__ static void commit_stage() {
    if constexpr (compiled_arch >= 800) commit_copies();
  }

  __device__ static void wait_for_stages(int pending) {
    static_assert(max_async_stages == 4);
    if constexpr (compiled_arch >= 800) {
      // Each of these is a branch before the barrier, so the usual case meets only one.
      wait_for_copies<2>();
      if (pending < 2) [[unlikely]] {
        wait_for_copies<1>();
        if (pending == 0) wait_for_copies<0>();
      }
    }
  }
};

template <class Gemm>
__global__ void __launch_bounds__(compiled_arch >= Gemm::first_arch ? Gemm::threads : 1, 1)
    multistage_gemm(const __grid_constant__ typename Gemm::Parameters parameters) {
  if constexpr (compiled_arch >= Gemm::first_arch) Gemm::run_block(parameters);
}

}  // namespace tessera::tile::detail
