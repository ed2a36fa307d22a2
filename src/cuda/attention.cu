// Flash attention over pages, for prefill and decode alike. A tile's rows are the query heads of one KV head for some
// tokens, so keys and values are read once for the whole group. Persistent blocks walk the lists that `prepare` made:
// one warp loads keys and values, one loads queries, and each consumer warpgroup overlaps the softmax of one block of
// keys with the product of the block before.
#include "cuda/online_softmax.cuh"
#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::cuda {
namespace {

constexpr int tail_granule = 16;  // keys in the TMA boxes that fetch a partly filled granule

struct Parameters {
  CUtensorMap query_map, granule_map, tail_map;
  AttentionWork work;
  Matrix out;
  const int32_t* pages;
  int32_t page_size;
  int32_t group;   // query heads for each KV head
  int32_t tokens;  // in one warpgroup's tile
  float scale;
};

template <Half T, int head_size, bool decode>
struct FlashAttention {
  static constexpr int num_consumers = decode ? 1 : prefill_warpgroups;
  static constexpr int consumer_threads = num_consumers * warpgroup_threads;
  // Registers move between whole warpgroups, and only prefill needs them moved.
  static constexpr int threads = consumer_threads + (decode ? 2 * warp_threads : warpgroup_threads);
  static constexpr int blocks_per_sm = decode ? decode_blocks_per_sm : 1;
  static constexpr int block_keys = decode ? 64 : 128;
  static constexpr int num_panels = head_size / 64;

  using QueryTile = SharedTile<T, query_rows, head_size>;
  using KeyTile = SharedTile<T, block_keys, head_size>;
  static constexpr int num_stages = (decode ? 80 : 160) * 1024 / sizeof(KeyTile);
  static constexpr int num_query_stages = decode ? 1 : 2;

  struct Shared {
    QueryTile queries[num_query_stages][num_consumers];
    KeyTile stages[num_stages];  // in the order of use: K0, then K1 and V0, K2 and V1, ..., then the last V
    Ring<num_query_stages> query_ring;
    Ring<num_stages> ring;
    bool merges;
  };
  static_assert(sizeof(Shared) <= (decode ? half_sm_shared_bytes : max_shared_bytes));

  struct Task : AttentionItem {
    int32_t head;
  };

  template <class Visit>
  __device__ static void for_each_task(const Parameters& p, Visit visit) {
    const AttentionList& list = decode ? p.work.decodes : p.work.prefills;
    const int num_kv = p.work.num_kv_heads, num_tasks = *list.size * num_kv;
    for (int round = 0, index = blockIdx.x; index < num_tasks; index = task_of(++round, blockIdx.x, gridDim.x)) {
      visit(Task{list.items[index / num_kv], index % num_kv});
    }
  }

  __device__ static void load_queries(const Parameters& p, Shared& shared) {
    prefetch_map(p.query_map);
    Cursor<num_query_stages> cursor;
    // Block 0 waits even with nothing to do, so that the end of this kernel implies the end of the one before.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    for_each_task(p, [&](const Task& task) {
      wait_for_previous_kernel();
      const int stage = shared.query_ring.acquire(cursor, num_consumers * p.tokens * p.group * head_size * sizeof(T));
      for (int consumer = 0; consumer < num_consumers; ++consumer) {
        for (int panel = 0; panel < num_panels; ++panel) {
          tma_load(shared.queries[stage][consumer].box(0, panel), p.query_map,
                   {panel * 64, task.head * p.group, task.first_token + consumer * p.tokens},
                   shared.query_ring.full(stage));
        }
      }
    });
  }

  __device__ static void load_keys_and_values(const Parameters& p, Shared& shared) {
    prefetch_map(p.granule_map);
    prefetch_map(p.tail_map);
    Cursor<num_stages> cursor;
    const int num_kv = p.work.num_kv_heads;
    for_each_task(p, [&](const Task& task) {
      const auto load = [&](int first_key, int kv_index) {
        // Keys from earlier steps can stream in under the kernels before this one.
        if (first_key + block_keys > task.num_old_keys) wait_for_previous_kernel();
        const int count = min(block_keys, round_up(task.num_keys - first_key, tail_granule));
        int rows[block_keys / key_granule];
#pragma unroll
        for (int i = 0; i < block_keys / key_granule; ++i) {
          const int key = first_key + i * key_granule;
          const int page = i * key_granule < count ? p.pages[task.first_page + key / p.page_size] : 0;
          rows[i] = kv_row(page, kv_index, num_kv, p.page_size) + key % p.page_size;
        }
        const int stage = shared.ring.acquire(cursor, count * head_size * sizeof(T));
        const auto load_box = [&](const CUtensorMap& map, int key, int row) {
#pragma unroll
          for (int panel = 0; panel < num_panels; ++panel) {
            tma_load(shared.stages[stage].box(key, panel), map, {panel * 64, row, 0}, shared.ring.full(stage),
                     decode ? Reuse::once : Reuse::normal);
          }
        };
#pragma unroll
        for (int i = 0; i < block_keys / key_granule; ++i) {
          const int first = i * key_granule;
          if (first + key_granule <= count) {
            load_box(p.granule_map, first, rows[i]);
          } else {
            for (int key = first; key < count; key += tail_granule) load_box(p.tail_map, key, rows[i] + key - first);
          }
        }
      };
      int key = task.first_key;
      load(key, task.head);
      for (; key + block_keys < task.end_key; key += block_keys) {
        load(key + block_keys, task.head);
        load(key, num_kv + task.head);
      }
      load(key, num_kv + task.head);
    });
  }

  // Rows past the sequence's end hold anything, and a weight of 0 does not cancel a NaN.
  __device__ static void clear_unwritten(KeyTile& values, int first_row, int consumer) {
    for (int piece = first_row * 8 + threadIdx.x % warpgroup_threads; piece < block_keys * 8;
         piece += warpgroup_threads) {
#pragma unroll
      for (int panel = 0; panel < num_panels; ++panel) reinterpret_cast<uint4*>(values.box(0, panel))[piece] = {};
    }
    fence_async_proxy();
    sync_threads(1 + consumer, warpgroup_threads);
  }

  __device__ static void consume(const Parameters& p, Shared& shared, int consumer) {
    const Coord corner = accumulator_coord(threadIdx.x % warpgroup_threads, 0);
    const int token_of_row[2] = {corner.row / p.group, (corner.row + 8) / p.group};
    const int skipped = consumer * p.tokens;
    Cursor<num_query_stages> query_cursor;
    Cursor<num_stages> cursor;

    // Two warpgroups take turns at the tensor cores, so that one's softmax runs under the other's products.
    const auto take_turn = [&] {
      if constexpr (num_consumers == 2) sync_threads(3 + consumer, consumer_threads);
    };
    const auto pass_turn = [&] {
      if constexpr (num_consumers == 2) arrive_threads(4 - consumer, consumer_threads);
    };
    if (consumer == 1) pass_turn();

    for_each_task(p, [&](const Task& task) {
      Accumulator<block_keys> scores;
      Accumulator<head_size> output;
      RegisterTile<T, block_keys> weights;
      OnlineSoftmax softmax(p.scale);

      const int queries = shared.query_ring.receive(query_cursor);
      const auto start_scores = [&](int stage) {
        start_product_transposed(scores, shared.queries[queries][consumer], shared.stages[stage], false);
      };
      const auto weigh_scores = [&](int first_key, int stage) {
        shared.ring.release(stage);
        if (first_key + block_keys >= task.end_key) shared.query_ring.release(queries);
        const int num_seen_by_all = task.position + skipped + 1 - first_key;
        if (num_seen_by_all < block_keys) {
#pragma unroll
          for (int i = 0; i < scores.count; ++i) {
            const int num_seen = num_seen_by_all + token_of_row[i / 2 % 2] - corner.column;
            if (accumulator_coord(0, i).column >= num_seen) scores.values[i] = -INFINITY;
          }
        }
        softmax.weigh(scores);
      };

      int key = task.first_key;
      int keys = shared.ring.receive(cursor);
      start_scores(keys);
      finish_product<0>(scores);
      weigh_scores(key, keys);
      weights.assign(scores);
#pragma unroll
      for (int i = 0; i < output.count; ++i) output.values[i] = 0;

      while (key + block_keys < task.end_key) {
        key += block_keys;
        keys = shared.ring.receive(cursor);
        take_turn();
        start_scores(keys);
        const int values = shared.ring.receive(cursor);
        start_product(output, weights, shared.stages[values], true);
        pass_turn();
        finish_product<1>(scores);
        weigh_scores(key, keys);
        finish_product<0>(output);
        shared.ring.release(values);
        softmax.correct(output);
        weights.assign(scores);
      }

      const int values = shared.ring.receive(cursor);
      if (key + block_keys > task.num_keys) clear_unwritten(shared.stages[values], task.num_keys - key, consumer);
      start_product(output, weights, shared.stages[values], true);
      finish_product<0>(output);
      shared.ring.release(values);
      softmax.normalise(output);

      if (decode && task.num_splits > 1) return merge_splits(p, shared, task, output, softmax);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int token = token_of_row[row];
        const int head = task.head * p.group + corner.row + 8 * row - token * p.group;
        T* to = row_of<T>(p.out, task.first_token + skipped + token) + head * head_size;
        store_row(output, row, to, token < p.tokens && skipped + token < task.num_tokens);
      }
    });
    if (consumer == 0) take_turn();
  }

  // Whichever block finishes a decode's last split merges them all, in the order of their keys.
  __device__ static void merge_splits(const Parameters& p, Shared& shared, const Task& task,
                                      const Accumulator<head_size>& output, const OnlineSoftmax& softmax) {
    const Coord corner = accumulator_coord(threadIdx.x, 0);
    const int num_rows = task.num_tokens * p.group;
    const int first_partial = task.first_partial * p.work.num_kv_heads + task.head;
    const auto partial_row = [&](int split, int row) {
      return (first_partial + split * p.work.num_kv_heads) * query_rows + row;
    };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (corner.row + 8 * row >= num_rows) continue;
      const int at = partial_row(task.split, corner.row + 8 * row);
      if (corner.column == 0) p.work.partial_weights[at] = softmax.log2_denominator(row);
      float* to = p.work.partial_outputs + at * head_size + corner.column;
#pragma unroll
      for (int i = 0; i < output.count; i += 4) {
        *reinterpret_cast<float2*>(to + i / 4 * 8) = {output.values[i + 2 * row], output.values[i + 2 * row + 1]};
      }
    }

    sync_threads(1, warpgroup_threads);
    if (threadIdx.x == 0) {
      __threadfence();
      auto* num_finished = reinterpret_cast<unsigned*>(p.work.num_finished + first_partial);
      shared.merges = atomicInc(num_finished, task.num_splits - 1) == task.num_splits - 1;  // wraps to zero
      __threadfence();
    }
    sync_threads(1, warpgroup_threads);
    if (!shared.merges) return;

    for (int piece = threadIdx.x; piece < num_rows * head_size / 4; piece += warpgroup_threads) {
      const int row = piece * 4 / head_size, column = piece * 4 % head_size;
      float4 total{};
      float top = -INFINITY, sum = 0;
#pragma unroll 8
      for (int split = 0; split < task.num_splits; ++split) {
        const int at = partial_row(split, row);
        const float log2_weight = __ldcg(p.work.partial_weights + at);
        const float4 part = __ldcg(reinterpret_cast<const float4*>(p.work.partial_outputs + at * head_size + column));
        const float new_top = fmaxf(top, log2_weight);
        const float kept = fast_exp2(top - new_top), weight = fast_exp2(log2_weight - new_top);
        total = {total.x * kept + part.x * weight, total.y * kept + part.y * weight, total.z * kept + part.z * weight,
                 total.w * kept + part.w * weight};
        sum = sum * kept + weight;
        top = new_top;
      }
      const float scale = fast_reciprocal(sum);
      T* to = row_of<T>(p.out, task.first_token + row / p.group) + (task.head * p.group + row % p.group) * head_size +
              column;
      *reinterpret_cast<uint2*>(to) = {pack<T>(total.x * scale, total.y * scale),
                                       pack<T>(total.z * scale, total.w * scale)};
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, Kernel::blocks_per_sm)
    attention_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  constexpr int consumer_warps = Kernel::consumer_threads / warp_threads;
  const int warp = warp_index();

  allow_next_kernel();
  if (threadIdx.x == 0) {
    shared.query_ring.init(consumer_warps);
    shared.ring.init(consumer_warps);
    publish_barriers();
  }
  __syncthreads();

  if (warp >= consumer_warps) {
    if constexpr (Kernel::num_consumers == 2) shrink_registers<40>();
    if (warp == consumer_warps && elect_one()) Kernel::load_keys_and_values(p, shared);
    if (warp == consumer_warps + 1 && elect_one()) Kernel::load_queries(p, shared);
  } else {
    if constexpr (Kernel::num_consumers == 2) grow_registers<232>();
    Kernel::consume(p, shared, warp / 4);
  }
}

template <Half T, int head_size, bool decode>
void enqueue_attention(Queue& queue, const Attention& op, const AttentionWork& work) {
  using Kernel = FlashAttention<T, head_size, decode>;
  const Batch& batch = op.batch;
  const int group = op.heads.num_query / op.heads.num_kv;
  Parameters p{.work = work,
               .out = op.out,
               .pages = batch.pages,
               .page_size = batch.page_size,
               .group = group,
               .tokens = batch.single_tokens ? 1 : work.tile_tokens,
               .scale = op.scale * log2_e};

  const char* doing = "computing attention";
  check(encode_tensor_map(p.query_map, {op.qkv.data,
                                        {head_size, op.heads.num_query, batch.num_tokens},
                                        {head_size, op.qkv.stride},
                                        {64, group, p.tokens}}),
        doing);
  const int64_t cache_rows = kv_row(op.cache.num_pages, 0, op.heads.num_kv, batch.page_size);
  const auto cache_shape = [&](int keys) {
    return matrix_shape(op.cache.data, cache_rows, head_size, head_size, keys, 64);
  };
  check(encode_tensor_map(p.granule_map, cache_shape(key_granule)), doing);
  check(encode_tensor_map(p.tail_map, cache_shape(tail_granule)), doing);

  const int max_items = decode ? work.max_decodes(batch.num_tokens, batch.num_slices)
                               : work.max_prefills(batch.num_tokens, batch.num_slices);
  const int num_blocks = std::min(max_items * op.heads.num_kv, queue.num_sms() * Kernel::blocks_per_sm);
  enqueue(queue, doing, attention_kernel<Kernel>,
          {.grid = dim3(num_blocks), .threads = Kernel::threads, .shared_bytes = sizeof(typename Kernel::Shared)}, p);
}

template <Half T, int head_size>
void enqueue_both(Queue& queue, const Attention& op, const AttentionWork& work) {
  if (!op.batch.single_tokens) enqueue_attention<T, head_size, false>(queue, op, work);
  enqueue_attention<T, head_size, true>(queue, op, work);
}

}  // namespace

void attention(Queue& queue, const Attention& op, const AttentionWork& work) {
  with_half(op.qkv.dtype,
            [&]<class T> { (op.heads.size == 64 ? enqueue_both<T, 64> : enqueue_both<T, 128>)(queue, op, work); });
}

}  // namespace tessera::cuda
