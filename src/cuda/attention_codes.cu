// Decode attention over an 8-bit cache. Widening in shared memory, as prefill does, would move seven bytes there for
// each one that is fetched. So here codes go straight to registers, where they become exact fp16 operands of one warp's
// matrix instructions. One warp fetches granules and one prepares queries. Four take a strip of each granule, and join
// their results at the end.
#include "cuda/attention_task.cuh"
#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/warp_mma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::cuda {
namespace {

constexpr int consumer_warps = key_granule / strip_keys;
constexpr int threads = (consumer_warps + 2) * warp_threads;

// A power of two that takes the largest of some magnitudes to [2^14, 2^15), which leaves the most of fp16's range
// below.
class Fp16Gain {
 public:
  // The whole warp offers its magnitudes. Returns what the gain was multiplied by, which is at most 1.
  __device__ float admit(float magnitude) {
    const int before = exponent_;
    exponent_ = max(exponent_, static_cast<int>(__reduce_max_sync(0xffffffff, __float_as_uint(magnitude)) >> 23));
    return power(max(127 + before - exponent_, 0));
  }

  __device__ float value() const { return power(268 - exponent_); }
  __device__ float inverse() const { return power(exponent_ - 14); }

 private:
  __device__ static float power(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

  int exponent_ = 15;  // biased, of the largest magnitude
};

template <DType dtype, int head_size>
struct CodesDecode {
  static constexpr bool is_fp8 = dtype == DType::fp8;
  static constexpr int num_tiles = head_size / StripLayout::tile_columns;
  static constexpr int blocks_per_sm = decode_blocks_per_sm(head_size);
  static constexpr int stage_bytes = 2 * consumer_warps * StripLayout::of({0, 0, head_size}, 0, dtype).strip_bytes;

  // Each warp's result for half of the tile's rows.
  struct Results {
    float4 outputs[consumer_warps][8][head_size / 4];
    float log2_weights[consumer_warps][8];
  };
  // The next task's, as each lane holds them.
  struct StagedQueries {
    uint4 tiles[num_tiles][warp_threads];
    float scale;  // undoes the gain that brought them into fp16's range
  };
  static constexpr int num_stages =
      ((blocks_per_sm == 2 ? half_sm_shared_bytes : max_shared_bytes) - sizeof(Results) - sizeof(StagedQueries) - 256) /
      stage_bytes;

  struct Shared {
    std::byte stages[num_stages][stage_bytes];
    Results results;
    StagedQueries queries;
    Ring<1> query_ring;
    Ring<num_stages> ring;
    bool merges;
  };

  using Queries = RegisterTile<fp16, head_size>;
  using Scores = Accumulator<strip_keys>;
  // Of each tile's 16 columns, the even ones come first and then the odd ones.
  using Output = Accumulator<head_size>;

  // Each lane looks up one granule's page, so that 32 lookups cost one latency.
  __device__ static void load_granules(const AttentionParameters& p, Shared& shared) {
    const int lane = threadIdx.x % warp_threads;
    Cursor<num_stages> cursor;
    for_each_task<true>(p, [&](const AttentionTask& task) {
      for (int first = task.first_key; first < task.end_key; first += warp_threads * key_granule) {
        const int key = first + lane * key_granule, count = min(key_granule, task.end_key - key);
        const int page = count > 0 ? task.page_of(p.op, key) : 0;
        const int bytes = 2 * ceil_div(count, strip_keys) * p.strips.strip_bytes;
        const std::byte* from = static_cast<const std::byte*>(p.op.cache.data) +
                                p.strips.strip(page, task.kv_head, key % p.strips.page_size, false);
#pragma unroll 1
        for (int turn = 0; turn < warp_threads && first + turn * key_granule < task.end_key; ++turn) {
          task.wait_for_keys(first + (turn + 1) * key_granule);
          if (Cursor<num_stages> own = cursor; lane == turn) {
            const int stage = shared.ring.acquire(own, bytes);
            bulk_load(shared.stages[stage], from, bytes, shared.ring.full(stage), Reuse::once);
          }
          cursor.advance();
          __syncwarp();
        }
      }
    });
  }

  // A lane takes four neighbouring columns of each tile, as it does of the keys. Rows and columns that do not exist are
  // zeros.
  __device__ static void stage_queries(const AttentionParameters& p, Shared& shared) {
    const int lane = threadIdx.x % warp_threads, size = p.op.heads.size;
    const QueryRow rows[2] = {QueryRow::of(p.tiling, lane / 4), QueryRow::of(p.tiling, lane / 4 + 8)};
    const auto to_floats = [&](uint32_t pair) {
      return p.op.qkv.dtype == DType::bf16 ? unpack<bf16>(pair) : unpack<fp16>(pair);
    };
    Cursor<1> cursor;
    for_each_task<true>(p, [&](const AttentionTask& task) {
      wait_for_previous_kernel();
      uint2 fours[2][num_tiles];
      uint32_t largest = 0;  // a pair of magnitudes
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint16_t* from = row_of<uint16_t>(p.op.qkv, task.first_token + rows[row].token) +
                               (task.first_head + rows[row].head) * size + lane % 4 * 4;
        const int num_columns = rows[row].in(task) ? size : 0;
#pragma unroll
        for (int tile = 0; tile < num_tiles; ++tile) {
          const uint2 four = tile * 16 < num_columns ? *reinterpret_cast<const uint2*>(from + tile * 16) : uint2{};
          largest = __vimax3_u16x2(largest, four.x & 0x7fff7fff, four.y & 0x7fff7fff);
          fours[row][tile] = four;
        }
      }
      Fp16Gain gain;
      gain.admit(fmaxf(to_floats(largest).x, to_floats(largest).y));
      const auto to_fp16 = [&](uint32_t pair) {
        return pack<fp16>(to_floats(pair).x * gain.value(), to_floats(pair).y * gain.value());
      };
      shared.query_ring.wait_until_free(cursor);
#pragma unroll
      for (int tile = 0; tile < num_tiles; ++tile) {
        const uint2 upper = fours[0][tile], lower = fours[1][tile];
        shared.queries.tiles[tile][lane] = {to_fp16(upper.x), to_fp16(lower.x), to_fp16(upper.y), to_fp16(lower.y)};
      }
      if (lane == 0) shared.queries.scale = gain.inverse();
      shared.query_ring.full(0).arrive();
    });
  }

  // The bytes of `four` that the selector's nibbles name, as two pairs. In fp8, the nibble 4 gives zero.
  __device__ static uint2 widen(uint32_t four, uint32_t selector) {
    if constexpr (is_fp8) {
      return fp8_to_fp16(__byte_perm(four, 0, selector));
    } else {
      return {biased_int8_pair_to_fp16(four, selector & 15, selector >> 4 & 15),
              biased_int8_pair_to_fp16(four, selector >> 8 & 15, selector >> 12)};
    }
  }

  // This lane's row of a pair of tiles. Past the head's size, keys run on into finite numbers (in fp8, the same tokens'
  // values) that meet the queries' zeros, and values give columns that are never stored.
  __device__ static const std::byte* tile_row(const std::byte* strip, int tile) {
    return strip + tile * StripLayout::tile_bytes + threadIdx.x % warp_threads * 16;
  }

  __device__ static Scores score(const Queries& queries, const std::byte* keys) {
    Scores sums[2] = {};  // two chains of dependent products for each eight keys
#pragma unroll
    for (int tile = 0; tile < num_tiles; tile += 2) {
      uint32_t codes[4];
      load_matrices(codes, tile_row(keys, tile));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 pairs = is_fp8 ? fp8_to_fp16(codes[i]) : widen(codes[i], 0x3210);
        warp_product(sums[i / 2].values + i % 2 * 4, queries.pairs + 4 * (tile + i / 2), pairs.x, pairs.y);
      }
    }
#pragma unroll
    for (int i = 0; i < Scores::count; ++i) sums[0].values[i] += sums[1].values[i];
    return sums[0];
  }

  // A transposed load gives a thread two columns of two tokens. Unwritten fp8 codes may be NaNs, which a weight of 0
  // does not cancel, so those from `num_keys` on are dropped.
  __device__ static void add_values(const Scores& scores, const std::byte* values, int num_keys, Output& output) {
    RegisterTile<fp16, strip_keys> weights;
    weights.assign(scores);
    const auto selector = [&](int token) {
      return !is_fp8 || token + 1 < num_keys ? 0x3120u : token < num_keys ? 0x4140u : 0x4444u;
    };
    const uint32_t low = selector(threadIdx.x % 4 * 2), high = selector(threadIdx.x % 4 * 2 + 8);
#pragma unroll
    for (int tile = 0; tile < num_tiles; tile += 2) {
      uint32_t codes[4];
      load_matrices_transposed(codes, tile_row(values, tile));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 first = widen(codes[2 * i], low), second = widen(codes[2 * i + 1], high);
        warp_product(output.values + 8 * (tile + i), weights.pairs, first.x, second.x);
        warp_product(output.values + 8 * (tile + i) + 4, weights.pairs, first.y, second.y);
      }
    }
  }

  // Of the four tokens whose scores this thread holds; 0 from `num_keys` on.
  __device__ static Four token_scales(const AttentionParameters& p, const std::byte* strip, int num_keys) {
    Four scales{1, 1, 1, 1};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int token = threadIdx.x % 4 * 2 + 4 * i;
      const float2 two = *reinterpret_cast<const float2*>(strip + p.strips.scale(token));
      if (!is_fp8) scales[i] = token < num_keys ? two.x : 0, scales[i + 1] = token + 1 < num_keys ? two.y : 0;
    }
    return scales;
  }

  __device__ static void multiply(Scores& scores, const Four& by_token, float factor) {
#pragma unroll
    for (int i = 0; i < Scores::count; ++i) scores.values[i] *= by_token[i / 4 * 2 + i % 2] * factor;
  }

  __device__ static void consume(const AttentionParameters& p, Shared& shared, int warp) {
    const int first_row = threadIdx.x % warp_threads / 4;
    const QueryRow rows[2] = {QueryRow::of(p.tiling, first_row), QueryRow::of(p.tiling, first_row + 8)};
    Cursor<1> query_cursor;
    Cursor<num_stages> cursor;
    for_each_task<true>(p, [&](const AttentionTask& task) {
      wait_for_previous_kernel();
      shared.query_ring.receive(query_cursor);
      Queries queries;
#pragma unroll
      for (int tile = 0; tile < num_tiles; ++tile) {
        const uint4 pairs = shared.queries.tiles[tile][threadIdx.x % warp_threads];
        uint32_t* to = queries.pairs + 4 * tile;
        to[0] = pairs.x, to[1] = pairs.y, to[2] = pairs.z, to[3] = pairs.w;
      }
      const float query_scale = shared.queries.scale;
      shared.query_ring.release_by_each_lane(0);

      Output output{};
      OnlineSoftmax softmax(p.scale);
      Fp16Gain gain;  // of the weights, which carry their values' scales
      if (is_fp8) gain.admit(1);

#pragma unroll 1
      for (int granule = task.first_key; granule < task.end_key; granule += key_granule) {
        const int stage = shared.ring.receive(cursor), key = granule + warp * strip_keys, num_keys = task.end_key - key;
        if (num_keys > 0) {
          const std::byte* keys = shared.stages[stage] + 2 * warp * p.strips.strip_bytes;
          const std::byte* values = keys + p.strips.strip_bytes;
          const Four scales = token_scales(p, values, num_keys);
          const float shrink = is_fp8 ? 1 : gain.admit(fmaxf(fmaxf(scales[0], scales[1]), fmaxf(scales[2], scales[3])));
          Scores scores = score(queries, keys);
          multiply(scores, token_scales(p, keys, strip_keys), query_scale);
          edit_scores(p, task, 0, rows, key, scores);
          softmax.weigh<0>(scores);
          if (__any_sync(0xffffffff, softmax.has_new_maximum() || shrink != 1)) softmax.correct(output, shrink);
          multiply(scores, scales, gain.value());
          add_values(scores, values, num_keys, output);
        }
        shared.ring.release(stage);
      }

      softmax.normalise(output, p.value_scale * gain.inverse());
      join_warps(p, shared.results, task, warp, output, softmax);
      if (task.num_splits > 1) merge_splits<head_size>(p, task, shared.merges);
    });
  }

  __device__ static void join_warps(const AttentionParameters& p, Results& results, const AttentionTask& task, int warp,
                                    const Output& output, const OnlineSoftmax& softmax) {
    const int lane = threadIdx.x % warp_threads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int num_rows = min(task.num_tokens * p.tiling.heads - 8 * half, 8);
      if (num_rows <= 0) return;
      sync_threads(1, warpgroup_threads);
      if (lane / 4 < num_rows) {
        results.log2_weights[warp][lane / 4] = softmax.log2_denominator(half);
#pragma unroll
        for (int tile = 0; tile < num_tiles; ++tile) {
          const float* x = output.values + 8 * tile + 2 * half;
          results.outputs[warp][lane / 4][4 * tile + lane % 4] = {x[0], x[4], x[1], x[5]};
        }
      }
      sync_threads(1, warpgroup_threads);
#pragma unroll 1
      for (int piece = threadIdx.x; piece < num_rows * head_size / 4; piece += warpgroup_threads) {
        const int row = piece * 4 / head_size, column = piece * 4 % head_size;
        float weights[consumer_warps];
        float4 parts[consumer_warps];
#pragma unroll
        for (int i = 0; i < consumer_warps; ++i) {
          weights[i] = results.log2_weights[i][row], parts[i] = results.outputs[i][row][column / 4];
        }
        Blend blend;
        blend.add(weights, parts);
        if (task.num_splits == 1) {
          store_output(p, task, 8 * half + row, column, blend.output());
        } else {
          const int at = partial_row(p, task, task.split, 8 * half + row);
          if (column == 0) p.work.partial_weights[at] = blend.log2_weight();
          blend.output().store(p.work.partial_outputs + at * head_size + column);
        }
      }
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(threads, Kernel::blocks_per_sm)
    codes_decode_kernel(const __grid_constant__ AttentionParameters p) {
  auto& shared = dynamic_shared<typename Kernel::Shared>();
  const int warp = warp_index();

  allow_next_kernel();
  if (threadIdx.x == 0) {
    shared.query_ring.init(consumer_warps * warp_threads, warp_threads);
    shared.ring.init(consumer_warps);
    publish_barriers();
  }
  __syncthreads();

  if (warp == consumer_warps) {
    Kernel::load_granules(p, shared);
  } else if (warp > consumer_warps) {
    Kernel::stage_queries(p, shared);
  } else {
    Kernel::consume(p, shared, warp);
    outlast_previous_kernel();
  }
}

template <class Kernel>
void enqueue_decode(Queue& queue, const AttentionParameters& p) {
  enqueue(queue, "computing attention", codes_decode_kernel<Kernel>,
          {.grid = decode_grid(p), .threads = threads, .shared_bytes = sizeof(typename Kernel::Shared)}, p);
}

}  // namespace

void enqueue_codes_decode(Queue& queue, const AttentionParameters& p) {
  with_head_size(p.op.heads, [&]<int size> {
    if (p.op.cache.dtype == DType::fp8) return enqueue_decode<CodesDecode<DType::fp8, size>>(queue, p);
    enqueue_decode<CodesDecode<DType::int8, size>>(queue, p);
  });
}

}  // namespace tessera::cuda
