// Flash attention over pages for sm_80, on the lists of work that `prepare` made. A warp holds 16 rows of queries. In a
// prefill each of eight warps has rows of its own; in a decode four share theirs, take a quarter of each block of keys,
// and join their results at the end. An 8-bit cache is widened in shared memory, so the products never see it.
#include <algorithm>

#include "cuda/sm80/attention_tiles.cuh"
#include "cuda/sm80/kernels.h"

namespace tessera::cuda {
namespace {

template <class T, int head_size, bool decode>
struct WarpAttention {
  static constexpr int sharing_warps = decode ? 4 : 1;
  static constexpr int warps = decode ? sharing_warps : prefill_warpgroups * query_rows / warp_query_rows;
  static constexpr int threads = warps * warp_threads;
  // Half a granule where shared memory or registers would run out.
  static constexpr int block_keys = key_granule / (std::same_as<T, float> || (!decode && head_size == 256) ? 2 : 1);
  static constexpr int warp_keys = block_keys / sharing_warps;

  using Tile = KeyTile<T, block_keys, head_size, threads>;
  using Products = WarpProducts<T, block_keys, warp_keys, head_size>;
  static constexpr int num_stages = std::clamp<int>((decode ? 48 : 64) * 1024 / sizeof(Tile), 3, 6);

  // Half of each warp's rows, padded to spread them over the banks.
  struct Results {
    alignas(16) float outputs[warps][8][head_size + 8];
    float log2_weights[warps][8];
  };

  struct Shared {
    union {
      Tile stages[num_stages];  // keys and values in turn
      Results results;
    };
    bool merges;
  };
  static_assert(sizeof(Shared) <= sm80_shared_bytes);

  __device__ static void run(const AttentionParameters& p, Shared& shared, const AttentionTask& task) {
    const int warp = warp_index(), first_row = decode ? 0 : warp * warp_query_rows;
    const int first_key = decode ? warp * warp_keys : 0;  // in a block
    const int skipped = first_row / p.tiling.heads;
    const bool has_rows = skipped < task.num_tokens;
    QueryRow rows[2];
    const T* queries[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const QueryRow row = QueryRow::of(p.tiling, first_row + threadIdx.x % warp_threads / 4 + 8 * i);
      // A row that does not exist repeats the first, and is not stored.
      queries[i] = row_of<T>(p.op.qkv, task.first_token + (row.in(task) ? row.token : 0)) +
                   (task.first_head + (row.in(task) ? row.head : 0)) * p.op.heads.size;
      rows[i] = {row.token - skipped, row.head};
    }
    Products products(queries, p.op.heads.size);
    Accumulator<head_size> output{};
    OnlineSoftmax softmax(p.scale);

    const auto key_of = [&](unsigned step) { return task.first_key + static_cast<int>(step / 2) * block_keys; };
    const auto page_of = [&](int key) {
      return key < task.end_key && !task.is_behind_window(p.op, key) ? task.page_of(p.op, key) : Tile::no_page;
    };
    int page = page_of(task.first_key);  // looked up a step early
    const auto fetch = [&](int step, int stage) {
      shared.stages[stage].fetch(p, task, page, key_of(step), step & 1);
      if (step & 1) page = page_of(key_of(step + 1));
    };
    const auto use = [&](int step, int stage) {
      if (!has_rows) return;
      if (step & 1) return products.add_values(&shared.stages[stage], first_key, output);
      Accumulator<warp_keys> scores = products.score(&shared.stages[stage], first_key);
      edit_scores(p, task, skipped, rows, key_of(step) + first_key, scores);
      softmax.weigh<0>(scores);
      if (__any_sync(0xffffffff, softmax.has_new_maximum())) softmax.correct(output);
      products.set_weights(scores);
    };
    run_pipeline<num_stages>(
        {0, 2 * ceil_div(task.end_key - task.first_key, block_keys)}, fetch,
        [&](int stage) { shared.stages[stage].widen(p.op.cache.dtype); }, use);

    softmax.normalise(output, p.value_scale);
#pragma unroll 1
    for (int half = 0; half < 2 && 8 * half < task.num_tokens * p.tiling.heads; ++half) {
      const Coord corner = accumulator_coord(threadIdx.x % warp_threads, 0);
      __syncthreads();
      shared.results.log2_weights[warp][corner.row] =
          half == 0 ? softmax.log2_denominator(0) : softmax.log2_denominator(1);
#pragma unroll
      for (int i = 0; i < output.count; i += 4) {
        const float* x = output.values + i;
        *reinterpret_cast<float2*>(&shared.results.outputs[warp][corner.row][2 * i + corner.column]) =
            half == 0 ? float2{x[0], x[1]} : float2{x[2], x[3]};
      }
      __syncthreads();
      store_half(p, shared.results, task, half);
    }
    if (decode && task.num_splits > 1) merge_splits<head_size>(p, task, shared.merges);
    __syncthreads();
  }

  __device__ static void store_half(const AttentionParameters& p, const Results& results, const AttentionTask& task,
                                    int half) {
#pragma unroll 1
    for (unsigned index = threadIdx.x * 4; index < warps / sharing_warps * 8 * head_size; index += threads * 4) {
      const int warp = index / (8 * head_size), row = index / head_size % 8, column = index % head_size;
      const int tile_row = warp * warp_query_rows + 8 * half + row;
      if (tile_row >= task.num_tokens * p.tiling.heads) return;
      if constexpr (decode) {
        join_piece<head_size>(p, task, results.outputs, results.log2_weights, row, tile_row, column);
      } else {
        store_output(p, task, tile_row, column, Four::load(&results.outputs[warp][row][column]));
      }
    }
  }
};

template <class T, int head_size, bool decode>
__global__ void __launch_bounds__(WarpAttention<T, head_size, decode>::threads, 1)
    attention_kernel(const __grid_constant__ AttentionParameters p) {
  using Kernel = WarpAttention<T, head_size, decode>;
  auto& shared = dynamic_shared<typename Kernel::Shared>();
  for_each_task<decode>(p, [&](const AttentionTask& task) { Kernel::run(p, shared, task); });
}

template <bool decode>
void enqueue_attention(Queue& queue, const AttentionParameters& p, dim3 grid) {
  with_activations(p.op.qkv.dtype, [&]<class T> {
    with_head_size(p.op.heads, [&]<int size> {
      using Kernel = WarpAttention<T, size, decode>;
      enqueue(queue, "computing attention", attention_kernel<T, size, decode>,
              {.grid = grid, .threads = Kernel::threads, .shared_bytes = sizeof(typename Kernel::Shared)}, p);
    });
  });
}

}  // namespace

void attention(Queue& queue, const Attention& op, const AttentionWork& work) {
  AttentionParameters p = attention_parameters(op, work);
  if (!op.batch.single_tokens || work.deterministic) enqueue_attention<false>(queue, p, dim3(work.prefill_blocks));
  p.tiling = work.decode;
  if (!work.deterministic) enqueue_attention<true>(queue, p, decode_grid(p));
  if (p.codes == InputCodes::none) quantize_rows(queue, op.out, op.quantized);
}

}  // namespace tessera::cuda
