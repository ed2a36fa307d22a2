// The public GEMM on Hopper. Blocks are persistent. One thread feeds a ring of stages with TMA, and each consumer
// warpgroup multiplies 64 rows of the tile. Two blocks, one above the other, may share their loads of B.
#pragma once

#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/wgmma_any.cuh"
#include "tessera/tile/epilogue/line_store.cuh"
#include "tessera/tile/gemm/plan.h"
#include "tessera/tile/mma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::tile::detail {

// A strided batch of matrices as TMA sees it. Returns false if it cannot. `box_lines` lines of 128 bytes move at a
// time.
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
  static constexpr int max_stages = max_tma_stages({rows, any_width ? 64 : max_width});
  static constexpr int step_depth = 128 / sizeof(Input);
  static constexpr bool promotes = sizeof(Input) == 1 && !is_integer<Input> && !config.fast_sums;
  // That way repeats the epilogue for every sum, and has too few registers for one that reads more than a few arrays.
  static constexpr bool can_store_by_tma =
      Ops::D::is_strided && OneOf<Result, fp16, bf16, float, tf32, int32_t> && sizeof(Output::epilogue) <= 64;

  // 64 rows of an operand for one step, whichever way they lie.
  using Box = SharedTile<uint16_t, 64, 64>;
  using Sums = Accumulator<max_width, Sum>;

  // FP8's partial sums take the registers in which results would wait.
  static constexpr int num_pieces = max_width * sizeof(Result) / 128;
  static constexpr int num_kept = !can_store_by_tma || promotes ? 0 : num_pieces < 4 ? num_pieces : 4;
  using Store = LineStore<std::conditional_t<can_store_by_tma, Result, float>, num_kept>;

  union WarpStore {
    SumChunk<Sum> chunk;
    LineBuffers lines;
  };

  struct Shared {
    Box boxes[tma_boxes(rows)];  // stage after stage: A's, then B's
    WarpStore stores[consumer_warps];
    Ring<max_stages> ring;
  };

  static_assert(sizeof(WarpStore) == tma_store_bytes && sizeof(Shared) <= max_shared_bytes);

 public:
  static constexpr int threads = (num_consumers + 1) * warpgroup_threads, shared_bytes = sizeof(Shared);

  struct Parameters {
    CUtensorMap a_map, b_map, d_map;
    Source source;
    Output output;
    GemmSchedule schedule;  // whose tiles are a cluster's
    int cluster, num_stages;
    int a_lines;  // of a box
    bool stores_by_tma;
  };

  // Fills in all but the source and the output. Returns false if TMA cannot read the operands.
  static bool plan(Parameters& p, int num_sms, int cluster, int stages) {
    const Ops& ops = p.source.first;
    const GemmBatch& batch = p.source.spacing;
    p.a_lines = a_along_depth && ops.extent.row < 64 ? ops.extent.row : 64;
    if (ops.depth > 0 &&
        !(describe_for_tma(p.a_map, ops.a, {ops.extent.row, ops.depth}, a_along_depth, batch.count, batch.a,
                           p.a_lines) &&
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
    p.num_stages = stages != 0 ? stages : max_tma_stages({rows, p.schedule.tile.column});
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

  // The ring has barriers for as many stages as the narrowest tile leaves room for.
  __device__ static void wrap(const Parameters& p, Cursor<max_stages>& cursor) {
    if (cursor.stage == p.num_stages) cursor = {0, cursor.parity ^ 1};
  }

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
    Cursor<max_stages> cursor;
    for_each_work(p, [&](const GemmWork& work) {
      const int a_boxes = max(0, min(num_consumers, ceil_div(extent.row - work.origin.row, 64)));
      const int b_boxes = min(width(p) / 64, ceil_div(extent.column - work.origin.column, 64));
      const int a_batch = p.source.spacing.a.stride != 0 ? work.batch : 0;
      const int b_batch = p.source.spacing.b.stride != 0 ? work.batch : 0;
#pragma unroll 1
      for (int step = work.steps.begin; step < work.steps.end; ++step) {
        const int stage = shared.ring.acquire(cursor, a_boxes * p.a_lines * 128 + b_boxes * sizeof(Box));
        wrap(p, cursor);
        Box *a = shared.boxes + stage * (num_consumers + width(p) / 64), *b = a + num_consumers;
        Barrier& full = shared.ring.full(stage);
#pragma unroll 1
        for (int i = rank(p); i < b_boxes; i += p.cluster) {
          const int3 at = box_at<b_along_depth>(work.origin.column + 64 * i, step, b_batch);
          if (p.cluster > 1) {
            tma_multicast(b + i, p.b_map, at, full, 0b11);
          } else {
            tma_load(b + i, p.b_map, at, full);
          }
        }
#pragma unroll 1
        for (int i = 0; i < a_boxes; ++i) {
          tma_load(a + i, p.a_map, box_at<a_along_depth>(work.origin.row + 64 * i, step, a_batch), full);
        }
      }
    });
  }

  // One warp's view of the ring, and the stage that it received last.
  struct Feed {
    const Parameters& p;
    Shared& shared;
    int consumer;
    Cursor<max_stages> cursor;
    int stage;
    uint64_t a, b;  // descriptors

    template <int columns>
    __device__ void receive() {
      const uint32_t start = cursor.stage * (num_consumers + columns / 64) * sizeof(Box);
      a = advance_descriptor(matrix_descriptor(shared.boxes + consumer, sizeof(Box)), start);
      b = advance_descriptor(matrix_descriptor(shared.boxes + num_consumers, sizeof(Box)), start);
      stage = shared.ring.receive(cursor);
      wrap(p, cursor);
    }

    // Starts sums (+)= a * b^T as one wgmma group, for the columns from `first` on.
    template <int columns>
    __device__ void start(Sum* sums, int first, bool accumulate) const {
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wgmma_any<columns, mma_type<Input>, mma_type<typename Ops::B::Value>, a_along_depth, b_along_depth>(
            sums, advance_descriptor(a, i * (a_along_depth ? 32 : mma_depth * 128)),
            advance_descriptor(b, first * 128 + i * (b_along_depth ? 32 : mma_depth * 128)), accumulate || i > 0);
      }
      wgmma_commit();
    }

    __device__ void release(int which) { shared.ring.release_to_peers(which, 0, p.cluster); }
  };

  template <int columns>
  __device__ static void multiply(Feed& feed, int num_steps, Sums& sums, Store& store) {
    if constexpr (any_width && columns > 64) {
      if (width(feed.p) < columns) return multiply<columns / 2>(feed, num_steps, sums, store);
    }
    if constexpr (promotes) {
      multiply_and_promote<columns>(feed, num_steps, sums);
    } else {
      // The last tile's results leave every fourth step, or every second if steps are few. Clusters take turns.
      const int beat = num_steps >= 16 ? 3 : 1;
      pin(sums.values);
#pragma unroll 1
      for (int step = 0; step < num_steps; ++step) {
        const int previous = feed.stage;
        feed.template receive<columns>();
        feed.template start<columns>(sums.values, 0, true);
        wgmma_wait<1>();
        if (step > 0) feed.release(previous);
        if (columns == max_width && store.is_waiting() && ((step + blockIdx.x / 2) & beat) == beat) store.send_one();
      }
      finish_product<0>(sums);
      feed.release(feed.stage);
    }
  }

  // Each step's FP8 sums are added to fp32 ones, 128 columns at a time. The other warpgroup has the tensor cores
  // meanwhile, but only for 256 cycles, so all else is done while this one's product runs.
  template <int columns>
  __device__ static void multiply_and_promote(Feed& feed, int num_steps, Sums& sums) {
    constexpr int part_columns = columns < 128 ? columns : 128;
    Accumulator<part_columns> part;
    feed.template receive<columns>();
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step) {
      const int stage = feed.stage;
#pragma unroll
      for (int first = 0; first < columns; first += part_columns) {
        const bool is_last = first + part_columns == columns;
        pin(part.values);
        feed.template start<part_columns>(part.values, first, false);
        if (is_last && step + 1 < num_steps) feed.template receive<columns>();
        finish_product<0>(part);
        if (is_last) feed.release(stage);
#pragma unroll
        for (int i = 0; i < part.count; ++i) sums.values[first / 2 + i] += part.values[i];
      }
    }
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int warp) {
    Feed feed{p, shared, warp / 4};
    Store store(p.d_map, shared.stores[warp].lines);
    SumChunk<Sum>& chunk = shared.stores[warp].chunk;
    for_each_work(p, [&](const GemmWork& work) {
      const Coord corner = work.origin + Coord{warp * chunk_rows, 0}, left = p.source.first.extent - corner;
      Sums sums = {};
      if (const int num_steps = work.steps.end - work.steps.begin; num_steps > 0) {
        multiply<max_width>(feed, num_steps, sums, store);
      }
      store.send_all();

      if constexpr (can_store_by_tma) {
        if (p.stores_by_tma && left.row >= chunk_rows && left.column >= width(p)) {
          return store.take(sums, width(p), p.output, corner, work.batch);
        }
      }
      tma_wait_for_store_reads<0>();
      p.output.template store_chunks<1, max_width / chunk_columns>(
          p.source[work.batch], corner, work.split, chunk,
          [&](int index) { chunk.put_accumulators([&](int i) { return sums.values[16 * index + i]; }); },
          width(p) / chunk_columns);
      store.clear();
    });
    store.send_all();
  }
};

template <class Gemm>
__global__ void __launch_bounds__(compiled_for_wgmma ? Gemm::threads : 1, 1)
    tma_gemm(const __grid_constant__ typename Gemm::Parameters parameters) {
  if constexpr (compiled_for_wgmma) Gemm::run_block(parameters);
}

}  // namespace tessera::tile::detail
