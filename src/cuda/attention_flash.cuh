// Prefill attention over pages with wgmma. Persistent blocks walk the lists that `prepare` made: producer warps load
// queries, keys and values, and each consumer warpgroup overlaps the softmax of one block of keys with the product of
// the block before.
#pragma once

#include "cuda/attention_widen.cuh"
#include "tessera/tile/arch/hopper.h"

namespace tessera::cuda {

struct FlashMaps {
  CUtensorMap queries, granules, strips;
};

// With `widens`, the cache holds 8-bit codes.
template <Half T, int head_size, bool widens>
struct FlashAttention {
  static constexpr int num_wideners = widens ? 4 : 0;
  static constexpr int num_consumers = prefill_warpgroups;
  static constexpr int consumer_threads = num_consumers * warpgroup_threads;
  // Registers move between whole warpgroups.
  static constexpr int threads = consumer_threads + warpgroup_threads;
  static constexpr int producer_registers = widens ? 72 : 40;
  static constexpr int consumer_registers = widens ? 216 : 232;
  static constexpr int block_keys = head_size == 256 ? key_granule : max_block_keys;
  static constexpr int num_panels = head_size / 64;

  using QueryTile = SharedTile<T, query_rows, head_size>;
  using KeyTile = SharedTile<T, block_keys, head_size>;
  using KeyWidener = Widener<T, block_keys, head_size>;
  static constexpr int ring_kilobytes = !widens ? 160 : head_size == 256 ? 96 : 128;
  static constexpr int num_stages = ring_kilobytes * 1024 / sizeof(KeyTile);
  static constexpr int num_query_stages = head_size <= (widens ? 64 : 128) ? 2 : 1;

  struct Shared {
    QueryTile queries[num_query_stages][num_consumers];
    KeyTile stages[num_stages];  // in the order of use: K0, then K1 and V0, K2 and V1, ..., then the last V
    std::conditional_t<widens, typename KeyWidener::Shared, char> wideners[4];
    Ring<num_query_stages> query_ring;
    Ring<num_stages> ring;
  };
  static_assert(sizeof(Shared) <= max_shared_bytes);

  __device__ static int tile_tokens(const AttentionParameters& p) {
    return p.op.batch.single_tokens ? 1 : p.tiling.tokens;
  }

  __device__ static void load_queries(const AttentionParameters& p, const FlashMaps& maps, Shared& shared,
                                      const AttentionTask& task, Cursor<num_query_stages>& cursor) {
    wait_for_previous_kernel();
    const int tokens = tile_tokens(p);
    const int stage =
        shared.query_ring.acquire(cursor, num_consumers * tokens * p.tiling.heads * head_size * sizeof(T));
    for (int consumer = 0; consumer < num_consumers; ++consumer) {
      for (int panel = 0; panel < num_panels; ++panel) {
        tma_load(shared.queries[stage][consumer].box(0, panel), maps.queries,
                 {panel * 64, task.first_head, task.first_token + consumer * tokens}, shared.query_ring.full(stage));
      }
    }
  }

  __device__ static void load_keys_and_values(const AttentionParameters& p, const FlashMaps& maps, Shared& shared) {
    prefetch_map(maps.granules);
    prefetch_map(maps.strips);
    Cursor<num_stages> cursor;
    const int num_kv = p.op.heads.num_kv, page_size = p.op.batch.page_size;
    for_each_task<false>(p, [&](const AttentionTask& task) {
      const auto load = [&](int first_key, int kv_index) {
        const int count = min(block_keys, round_up(task.num_keys - first_key, strip_keys));
        int rows[block_keys / key_granule];
#pragma unroll
        for (int i = 0; i < block_keys / key_granule; ++i) {
          const int key = first_key + i * key_granule;
          const bool exists = i * key_granule < count && !task.is_behind_window(p.op, key);
          rows[i] =
              exists ? kv_row(task.page_of(p.op, key), kv_index, num_kv, page_size) + key % page_size : -key_granule;
        }
        task.wait_for_keys(first_key + block_keys);
        const int stage = shared.ring.acquire(cursor, count * head_size * sizeof(T));
        const auto load_box = [&](const CUtensorMap& map, int key, int row) {
#pragma unroll
          for (int panel = 0; panel < num_panels; ++panel) {
            tma_load(shared.stages[stage].box(key, panel), map, {panel * 64, row, 0}, shared.ring.full(stage));
          }
        };
#pragma unroll
        for (int i = 0; i < block_keys / key_granule; ++i) {
          const int first = i * key_granule;
          if (first + key_granule <= count) {
            load_box(maps.granules, first, rows[i]);
          } else {
#pragma unroll 1
            for (int key = first; key < count; key += strip_keys) load_box(maps.strips, key, rows[i] + key - first);
          }
        }
      };
      int key = task.first_key;
      load(key, task.kv_head);
      for (; key + block_keys < task.end_key; key += block_keys) {
        load(key + block_keys, task.kv_head);
        load(key, num_kv + task.kv_head);
      }
      load(key, num_kv + task.kv_head);
    });
  }

  // All four producer warps widen, and the first also loads the queries.
  __device__ static void widen_keys_and_values(const AttentionParameters& p, const FlashMaps& maps, Shared& shared,
                                               int warp) {
    KeyWidener widener(p, shared.wideners[warp], warp);
    Cursor<num_query_stages> query_cursor;
    Cursor<num_stages> cursor;
    for_each_task<false>(p, [&](const AttentionTask& task) {
      const int num_tiles = 2 * ceil_div(task.end_key - task.first_key, block_keys);
#pragma unroll 1
      for (int tile = -KeyWidener::lookahead; tile < num_tiles; ++tile) {
        if (tile + KeyWidener::lookahead < num_tiles) widener.fetch(task, tile + KeyWidener::lookahead, num_tiles);
        if (tile < 0) continue;
        const int stage = shared.ring.wait_until_free(cursor);
        widener.widen(shared.stages[stage]);
        if (threadIdx.x % warp_threads == 0) shared.ring.full(stage).arrive();
        if (warp > 0 || tile > 0) continue;
        if (auto own = query_cursor; elect_one()) load_queries(p, maps, shared, task, own);
        query_cursor.advance();
        __syncwarp();
      }
    });
  }

  __device__ static void produce(const AttentionParameters& p, const FlashMaps& maps, Shared& shared, int warp) {
    if constexpr (widens) {
      widen_keys_and_values(p, maps, shared, warp);
    } else if (warp == 0 && elect_one()) {
      load_keys_and_values(p, maps, shared);
    } else if (warp == 1 && elect_one()) {
      prefetch_map(maps.queries);
      Cursor<num_query_stages> cursor;
      for_each_task<false>(p, [&](const AttentionTask& task) { load_queries(p, maps, shared, task, cursor); });
    }
  }

  // Rows past the sequence's end hold anything, and a weight of 0 does not cancel a NaN.
  __device__ static void clear_unwritten(KeyTile& values, int first_row, int consumer) {
#pragma unroll 1
    for (int piece = first_row * 8 + threadIdx.x % warpgroup_threads; piece < block_keys * 8;
         piece += warpgroup_threads) {
#pragma unroll
      for (int panel = 0; panel < num_panels; ++panel) reinterpret_cast<uint4*>(values.box(0, panel))[piece] = {};
    }
    fence_async_proxy();
    sync_threads(1 + consumer, warpgroup_threads);
  }

  __device__ static void consume(const AttentionParameters& p, Shared& shared, int consumer) {
    const int first_row = accumulator_coord(threadIdx.x % warpgroup_threads, 0).row;
    const QueryRow rows[2] = {QueryRow::of(p.tiling, first_row), QueryRow::of(p.tiling, first_row + 8)};
    const int skipped = consumer * p.tiling.tokens;
    Cursor<num_query_stages> query_cursor;
    Cursor<num_stages> cursor;

    // Two warpgroups take turns at the tensor cores, so that one's softmax runs under the other's products.
    const auto take_turn = [&] { sync_threads(3 + consumer, consumer_threads); };
    const auto pass_turn = [&] { arrive_threads(4 - consumer, consumer_threads); };
    if (consumer == 1) pass_turn();

    for_each_task<false>(p, [&](const AttentionTask& task) {
      Accumulator<block_keys> scores;
      Accumulator<head_size> output;
      RegisterTile<T, block_keys> weights;
      OnlineSoftmax softmax(p.scale);

      const int queries = shared.query_ring.receive(query_cursor);
      int key = task.first_key, keys = shared.ring.receive(cursor);
      const auto start_scores = [&] {
        start_product_transposed(scores, shared.queries[queries][consumer], shared.stages[keys], false);
      };
      const auto weigh_scores = [&] {
        const bool is_last = key + block_keys >= task.end_key;
        shared.ring.release(keys);
        if (is_last) shared.query_ring.release(queries);
        edit_scores(p, task, skipped, rows, key, scores);
        softmax.weigh<8>(scores);
        // Waiting here also keeps ptxas from moving the wait for the values' product ahead of the softmax.
        pin(scores.values);
        if (!is_last) keys = shared.ring.receive(cursor);
      };

      start_scores();
      finish_product<0>(scores);
      weigh_scores();
      weights.assign(scores);
#pragma unroll
      for (int i = 0; i < output.count; ++i) output.values[i] = 0;

      while (key + block_keys < task.end_key) {
        key += block_keys;
        take_turn();
        start_scores();
        const int values = shared.ring.receive(cursor);
        start_product(output, weights, shared.stages[values], true);
        pass_turn();
        finish_product<1>(scores);
        weigh_scores();
        finish_product<0>(output);
        shared.ring.release(values);
        if (__any_sync(0xffffffff, softmax.has_new_maximum())) softmax.correct(output);
        weights.assign(scores);
      }

      const int values = shared.ring.receive(cursor);
      if (key + block_keys > task.num_keys) clear_unwritten(shared.stages[values], task.num_keys - key, consumer);
      start_product(output, weights, shared.stages[values], true);
      finish_product<0>(output);
      shared.ring.release(values);
      softmax.normalise(output, p.value_scale);

      if (p.codes == InputCodes::none) {
        store<InputCodes::none>(p, task, skipped, rows, output);
      } else if (p.codes == InputCodes::fp8) {  // choosing for each element instead would spill
        store<InputCodes::fp8>(p, task, skipped, rows, output);
      } else {
        store<InputCodes::int8>(p, task, skipped, rows, output);
      }
    });
    // The first takes the turn that was passed last. Keeping `consumer` until here would spill.
    if (threadIdx.x < warpgroup_threads) sync_threads(3, consumer_threads);
  }

  template <InputCodes codes>
  __device__ static void store(const AttentionParameters& p, const AttentionTask& task, int skipped,
                               const QueryRow (&rows)[2], const Accumulator<head_size>& output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const QueryRow row{skipped + rows[i].token, rows[i].head};
      const int size = p.op.heads.size, num_columns = rows[i].token < p.tiling.tokens && row.in(task) ? size : 0;
      const int token = task.first_token + row.token, first_column = (task.first_head + row.head) * size;
      T* plain = row_of<T>(p.op.out, token) + first_column;
      uint8_t* copy = row_of<uint8_t>(p.op.quantized.codes, token) + first_column;
      store_row<T>(output, i, [&](int column, uint4 pairs) {
        if (column >= num_columns) return;
        if (codes == InputCodes::none || p.op.out.data != nullptr) *reinterpret_cast<uint4*>(plain + column) = pairs;
        if (codes == InputCodes::none) return;
        *reinterpret_cast<uint2*>(copy + column) = {output_codes<T>(p, codes, pairs.x, pairs.y),
                                                    output_codes<T>(p, codes, pairs.z, pairs.w)};
      });
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, 1)
    flash_attention_kernel(const __grid_constant__ FlashMaps maps, const __grid_constant__ AttentionParameters p) {
  extern __shared__ __align__(1024) unsigned char memory[];  // dynamic_shared() would take registers that are needed
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  constexpr int consumer_warps = Kernel::consumer_threads / warp_threads;
  const int warp = warp_index();

  allow_next_kernel();
  if (threadIdx.x == 0) {
    shared.query_ring.init(consumer_warps);
    shared.ring.init(consumer_warps, std::max(Kernel::num_wideners, 1));
    if constexpr (Kernel::num_wideners > 0) {
      for (auto& widener : shared.wideners) widener.ring.init(1);
    }
    publish_barriers();
  }
  __syncthreads();

  if (warp >= consumer_warps) {
    shrink_registers<Kernel::producer_registers>();
    Kernel::produce(p, maps, shared, warp - consumer_warps);
  } else {
    grow_registers<Kernel::consumer_registers>();
    Kernel::consume(p, shared, warp / 4);
    outlast_previous_kernel();
  }
}

template <class Kernel>
void enqueue_flash_kernel(Queue& queue, const AttentionParameters& p) {
  const char* doing = "computing attention";
  const Attention& op = p.op;
  const int32_t size = op.heads.size;
  // Boxes that reach past a head's size, or lie before the cache, are filled with zeros.
  FlashMaps maps{};
  check(encode_tensor_map(maps.queries, {op.qkv.data,
                                         {size, op.heads.num_query, op.batch.num_tokens},
                                         {size, op.qkv.stride},
                                         {64, p.tiling.heads, op.batch.single_tokens ? 1 : p.tiling.tokens}}),
        doing);
  if (Kernel::num_wideners == 0) {
    const int64_t num_rows = kv_row(op.cache.num_pages, 0, op.heads.num_kv, op.batch.page_size);
    check(encode_tensor_map(maps.granules, matrix_shape(op.cache.data, num_rows, size, size, key_granule, 64)), doing);
    check(encode_tensor_map(maps.strips, matrix_shape(op.cache.data, num_rows, size, size, strip_keys, 64)), doing);
  }
  const int max_tasks = p.work.max_prefills(op.batch.num_tokens, op.batch.num_slices) * p.tiling.num_parts;
  const dim3 grid(std::min(max_tasks, p.work.prefill_blocks));
  enqueue(queue, doing, flash_attention_kernel<Kernel>,
          {.grid = grid, .threads = Kernel::threads, .shared_bytes = sizeof(typename Kernel::Shared)}, maps, p);
}

template <Half T>
void enqueue_flash_attention(Queue& queue, const AttentionParameters& p) {
  with_head_size(p.op.heads, [&]<int size> {
    if (size_of(p.op.cache.dtype) == 2) return enqueue_flash_kernel<FlashAttention<T, size, false>>(queue, p);
    enqueue_flash_kernel<FlashAttention<T, size, true>>(queue, p);
  });
}

}  // namespace tessera::cuda
