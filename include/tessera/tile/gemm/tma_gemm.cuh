// The public GEMM on Hopper. Blocks are persistent. One thread feeds a ring of stages with TMA, and each consumer
// warpgroup multiplies 64 rows of the tile. Two blocks, one above the other, may share their loads of B.
#pragma once

#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/wgmma_any.cuh"
#include "tessera/tile/epilogue/finish.cuh"
#include "tessera/tile/gemm/plan.h"
#include "tessera/tile/mma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::tile::detail {

// A strided batch of matrices as TMA sees it, or nothing if TMA cannot. `box_lines` lines of 128 bytes move at a time.
template <class Ref>
bool describe_for_tma(CUtensorMap& map, const Ref& ref, Coord extent, bool along_rows, int32_t count,
                      BatchSpacing spacing, int box_lines) {
  constexpr int64_t size = sizeof(*ref.data);
  const Strided strides = ref.layout;
  const int64_t line_bytes = extent[along_rows] * size, num_lines = extent[!along_rows];
  const int64_t line_stride = (along_rows ? strides.row_stride : strides.column_stride) * size;
  const int64_t batch_stride = count > 1 && spacing.stride != 0 ? spacing.stride * size : line_stride;
  return spacing.pointers == nullptr && (along_rows ? strides.column_stride : strides.row_stride) == 1 &&
         line_bytes % 2 == 0 && line_bytes / 2 <= INT32_MAX && line_stride > 0 && batch_stride > 0 &&
         (reinterpret_cast<uintptr_t>(ref.data) | line_stride | batch_stride) % 16 == 0 &&
         encode_tensor_map(map, {ref.data,
                                 {line_bytes / 2, num_lines, spacing.stride != 0 ? count : 1},
                                 {line_stride / 2, batch_stride / 2},
                                 {64, box_lines, 1}}) == cudaSuccess;
}

// Without a tile in the configuration, its width is chosen at run time.
template <tile::GemmConfig config, bool a_along_depth, bool b_along_depth, class Source, class Output>
class TmaGemm {
  using Ops = typename Source::Operands;
  using Sum = typename Output::Sum;
  using Input = typename Ops::A::Value;
  using Result = typename Ops::D::Value;

  static constexpr bool any_width = config.tile.row == 0;
  static constexpr int rows = any_width ? 128 : config.tile.row, max_width = any_width ? 256 : config.tile.column;
  static constexpr int num_consumers = rows / mma_rows, consumer_warps = 4 * num_consumers;
  static constexpr int num_stages = config.stages != 0 ? config.stages : max_tma_stages({rows, max_width});
  static constexpr int step_depth = 128 / sizeof(Input);
  static constexpr bool promotes = sizeof(Input) == 1 && !is_integer<Input> && !config.fast_sums;
  static constexpr bool can_store_by_tma = Ops::D::is_strided && OneOf<Result, fp16, bf16, float, tf32, int32_t>;

  // 64 rows of an operand for one step, whichever way they lie.
  using Box = SharedTile<uint16_t, 64, 64>;
  using Lines = SharedTile<uint8_t, chunk_rows, 128>;

  union WarpStore {
    SumChunk<Sum> chunk;
    Lines lines[2];
  };

  struct Shared {
    struct {
      Box a[num_consumers], b[max_width / 64];
    } stages[num_stages];
    WarpStore stores[consumer_warps];
    Ring<num_stages> ring;
  };

  static_assert(sizeof(WarpStore) == tma_store_bytes && sizeof(Shared) <= max_shared_bytes);

 public:
  static constexpr int threads = (num_consumers + 1) * warpgroup_threads, shared_bytes = sizeof(Shared);

  struct Parameters {
    CUtensorMap a_map, b_map, d_map;
    Source source;
    Output output;
    GemmSchedule schedule;  // whose tiles are a cluster's
    int cluster;
    bool stores_by_tma;
  };

  // Fills in all but the source and the output. Returns false if TMA cannot read the operands.
  static bool plan(Parameters& p, int num_sms, int cluster) {
    const Ops& ops = p.source.first;
    const GemmBatch& batch = p.source.spacing;
    if (ops.depth > 0 &&
        !(describe_for_tma(p.a_map, ops.a, {ops.extent.row, ops.depth}, a_along_depth, batch.count, batch.a, 64) &&
          describe_for_tma(p.b_map, ops.b, {ops.extent.column, ops.depth}, b_along_depth, batch.count, batch.b, 64))) {
      return false;
    }
    if constexpr (can_store_by_tma) {
      p.stores_by_tma = !p.output.reads_c && p.output.num_splits == 1 &&
                        describe_for_tma(p.d_map, ops.d, ops.extent, true, batch.count, batch.d, chunk_rows);
    }
    // Narrow tiles fill the chip sooner, but load more for each product.
    const int tiles_down = ceil_div(ops.extent.row, rows);
    p.cluster = cluster != 0 ? cluster : tiles_down % 2 == 0 || tiles_down > 32 ? 2 : 1;
    int64_t least = INT64_MAX;
    for (int width = max_width; width >= (any_width ? 64 : max_width); width /= 2) {
      const GemmSchedule schedule = p.source.schedule({rows * p.cluster, width}, step_depth, p.output.num_splits);
      const int64_t cost = int64_t{ceil_div(schedule.size(), num_sms / p.cluster)} * (width + 48);
      if (cost < least) least = cost, p.schedule = schedule;
    }
    return true;
  }

  __device__ static void run_block(const Parameters& p) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    allow_next_kernel();
    if (warp == consumer_warps && elect_one()) {
      prefetch_map(p.a_map), prefetch_map(p.b_map);
      shared.ring.init(consumer_warps * p.cluster);
      publish_barriers();
    }
    __syncthreads();
    cluster_arrive_relaxed(), cluster_wait();
    wait_for_previous_kernel();

    if (warp >= consumer_warps) {
      if constexpr (num_consumers > 1) shrink_registers<40>();
      if (warp == consumer_warps && elect_one()) produce(p, shared);
      __syncwarp();
      cluster_arrive_relaxed(), cluster_wait();
    } else {
      if constexpr (num_consumers > 1) grow_registers<232>();
      consume(p, shared, warp);
      // A block may not end while its peer can still arrive on its barriers, nor while TMA reads its memory.
      cluster_arrive_relaxed();
      tma_wait_for_store_reads<0>();
      cluster_wait();
    }
  }

 private:
  __device__ static int rank(const Parameters& p) { return blockIdx.x & (p.cluster - 1); }
  __device__ static int width(const Parameters& p) { return any_width ? p.schedule.tile.column : max_width; }

  template <class Visit>
  __device__ static void for_each_work(const Parameters& p, Visit visit) {
    const int shift = p.cluster - 1;
#pragma unroll 1
    for (int index = blockIdx.x >> shift; index < p.schedule.size(); index += gridDim.x >> shift) {
      GemmWork work = p.schedule[index];
      work.origin.row += rank(p) * rows;
      visit(work);
    }
  }

  template <bool along_depth>
  __device__ static int3 box_at(int row, int step, int batch) {
    return along_depth ? int3{step * 64, row, batch} : int3{row, step * 64, batch};
  }

  // Boxes that lie wholly outside are left out: TMA is slow to fill in zeros, and their sums are never stored.
  __device__ static void produce(const Parameters& p, Shared& shared) {
    const Coord extent = p.source.first.extent;
    Cursor<num_stages> cursor;
    for_each_work(p, [&](const GemmWork& work) {
      const int a_boxes = max(0, min(num_consumers, ceil_div(extent.row - work.origin.row, 64)));
      const int b_boxes = min(width(p) / 64, ceil_div(extent.column - work.origin.column, 64));
      const int a_batch = p.source.spacing.a.stride != 0 ? work.batch : 0;
      const int b_batch = p.source.spacing.b.stride != 0 ? work.batch : 0;
#pragma unroll 1
      for (int step = work.steps.begin; step < work.steps.end; ++step) {
        const int stage = shared.ring.acquire(cursor, (a_boxes + b_boxes) * sizeof(Box));
        Barrier& full = shared.ring.full(stage);
#pragma unroll 1
        for (int i = rank(p); i < b_boxes; i += p.cluster) {
          const int3 at = box_at<b_along_depth>(work.origin.column + 64 * i, step, b_batch);
          if (p.cluster > 1) {
            tma_multicast(&shared.stages[stage].b[i], p.b_map, at, full, 0b11);
          } else {
            tma_load(&shared.stages[stage].b[i], p.b_map, at, full);
          }
        }
#pragma unroll 1
        for (int i = 0; i < a_boxes; ++i) {
          tma_load(&shared.stages[stage].a[i], p.a_map, box_at<a_along_depth>(work.origin.row + 64 * i, step, a_batch),
                   full);
        }
      }
    });
  }

  // Starts one step's sums (+)= a * b^T as one wgmma group.
  template <int columns>
  __device__ static void start_step(Sum* sums, const Box& a, const Box& b, bool accumulate) {
    const uint64_t a_start = matrix_descriptor(&a, sizeof(Box)), b_start = matrix_descriptor(&b, sizeof(Box));
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma_any<columns, mma_type<Input>, mma_type<typename Ops::B::Value>, a_along_depth, b_along_depth>(
          sums, advance_descriptor(a_start, i * (a_along_depth ? 32 : mma_depth * 128)),
          advance_descriptor(b_start, i * (b_along_depth ? 32 : mma_depth * 128)), accumulate || i > 0);
    }
    wgmma_commit();
  }

  template <int columns>
  __device__ static void multiply(const Parameters& p, Shared& shared, Cursor<num_stages>& cursor, int consumer,
                                  Range steps, Accumulator<max_width, Sum>& sums) {
    if constexpr (any_width && columns > 64) {
      if (width(p) < columns) return multiply<columns / 2>(p, shared, cursor, consumer, steps, sums);
    }
    const auto release = [&](int stage) { shared.ring.release_to_peers(stage, 0, p.cluster); };
    if constexpr (promotes) {
      // Each step's FP8 sums are added to fp32 ones, while the other warpgroup has the tensor cores.
      constexpr int part_columns = columns < 128 ? columns : 128;
      Accumulator<part_columns> part;
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        const int stage = shared.ring.receive(cursor);
#pragma unroll
        for (int first = 0; first < columns; first += part_columns) {
          pin(part.values);
          start_step<part_columns>(part.values, shared.stages[stage].a[consumer], shared.stages[stage].b[first / 64],
                                   false);
          finish_product<0>(part);
          if (first + part_columns == columns) release(stage);
#pragma unroll
          for (int i = 0; i < part.count; ++i) sums.values[first / 2 + i] += part.values[i];
        }
      }
    } else {
      int previous = -1;
      pin(sums.values);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        const int stage = shared.ring.receive(cursor);
        start_step<columns>(sums.values, shared.stages[stage].a[consumer], shared.stages[stage].b[0], true);
        wgmma_wait<1>();
        if (previous >= 0) release(previous);
        previous = stage;
      }
      finish_product<0>(sums);
      if (previous >= 0) release(previous);
    }
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int warp) {
    WarpStore& store = shared.stores[warp];
    Cursor<num_stages> cursor;
    for_each_work(p, [&](const GemmWork& work) {
      Accumulator<max_width, Sum> sums = {};
      multiply<max_width>(p, shared, cursor, warp / 4, work.steps, sums);

      const Coord corner = work.origin + Coord{warp * chunk_rows, 0}, left = p.source.first.extent - corner;
      tma_wait_for_store_reads<0>();
      if constexpr (can_store_by_tma) {
        if (p.stores_by_tma && left.row >= chunk_rows && left.column >= width(p)) {
          return store_by_tma(p, sums, corner, work.batch, store.lines);
        }
      }
      p.output.template store_chunks<1, max_width / chunk_columns>(
          p.source[work.batch], corner, work.split, store.chunk,
          [&](int index) { store.chunk.put_accumulators([&](int i) { return sums.values[16 * index + i]; }); },
          width(p) / chunk_columns);
    });
  }

  // The short way out, for a warp whose rows are whole: it fills one buffer while TMA drains the other.
  __device__ static void store_by_tma(const Parameters& p, const Accumulator<max_width, Sum>& sums, Coord corner,
                                      int32_t batch, Lines (&buffers)[2]) {
    constexpr int line_columns = 128 / sizeof(Result);
    const int lane = threadIdx.x % warp_threads;
    const auto pair = [&](int index) {
      const auto value = [&](int i) {
        return p.output.value(p.output.scaled(sums.values[i]), corner + accumulator_coord(lane, i), batch);
      };
      return convert_packet<Result>(Packet<decltype(value(0)), 2>{value(index), value(index + 1)});
    };
#pragma unroll
    for (int first = 0; first < max_width; first += line_columns) {
      if (first >= width(p)) break;
      Lines& lines = buffers[first / line_columns % 2];
      tma_wait_for_store_reads<1>();
      __syncwarp();
#pragma unroll
      for (int column = 0; column < line_columns; column += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto results = pair((first + column) / 2 + 2 * i);
          if constexpr (sizeof(Result) == 2) {
            results.store(&pairs[i]);
          } else {
            const Coord at = accumulator_coord(lane, column / 2 + 2 * i);
            results.store(lines.at(at.row, at.column * 4));
          }
        }
        if constexpr (sizeof(Result) == 2) store_matrices(lines.at(lane % 16, (column + lane / 16 * 8) * 2), pairs);
      }
      fence_async_proxy();
      __syncwarp();
      if (lane == 0) tma_store(p.d_map, {(corner.column + first) * int{sizeof(Result) / 2}, corner.row, batch}, &lines);
      tma_commit_stores();
    }
  }
};

template <class Gemm>
__global__ void __launch_bounds__(compiled_for_wgmma ? Gemm::threads : 1, 1)
    tma_gemm(const __grid_constant__ typename Gemm::Parameters parameters) {
  if constexpr (compiled_for_wgmma) Gemm::run_block(parameters);
}

}  // namespace tessera::tile::detail
