// Decode attention over an 8-bit cache. Widening in shared memory, as prefill does, would move seven bytes there for
// each one that is fetched. So here codes go straight to registers, where they become exact fp16 operands of one warp's
// matrix instructions.
#include "cuda/attention_decode.cuh"

namespace tessera::cuda {
namespace {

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

template <DType dtype, int padded_size>
struct CodesCache {
  static constexpr int head_size = padded_size;
  static constexpr int joined_rows = 8;
  static constexpr bool is_fp8 = dtype == DType::fp8;
  static constexpr int num_tiles = head_size / StripLayout::tile_columns;

  using Parameters = AttentionParameters;
  using Scores = Accumulator<strip_keys>;
  // Of each tile's 16 columns, the even ones come first and then the odd ones.
  using Output = Accumulator<head_size>;

  struct alignas(16) Granule {
    std::byte bytes[2 * strip_warps * StripLayout::of({0, 0, head_size}, 0, dtype).strip_bytes];
  };
  // As each lane holds them.
  struct Queries {
    uint4 tiles[num_tiles][warp_threads];
    float scale;  // undoes the gain that brought them into fp16's range
  };

  __device__ static bool stores_keys(const Parameters&) { return false; }
  __device__ static int strip_bytes(const Parameters& p) { return p.strips.strip_bytes; }

  __device__ static int64_t place(const Parameters& p, const AttentionTask& task, int page, int key) {
    return p.strips.strip(page, task.kv_head, key % p.strips.page_size, false);
  }

  __device__ static void load(const Parameters& p, Granule& to, int64_t first_byte, int num_strips, int /*num_stored*/,
                              Barrier& full) {
    bulk_load(to.bytes, static_cast<const std::byte*>(p.op.cache.data) + first_byte, 2 * num_strips * strip_bytes(p),
              full, Reuse::once);
  }

  // A lane takes four neighbouring columns of each tile, as it does of the keys. Rows and columns that do not exist are
  // zeros.
  template <class Wait>
  __device__ static void stage_queries(const Parameters& p, const AttentionTask& task, Queries& to,
                                       Wait wait_for_room) {
    const int lane = threadIdx.x % warp_threads, size = p.op.heads.size;
    const QueryRow rows[2] = {QueryRow::of(p.tiling, lane / 4), QueryRow::of(p.tiling, lane / 4 + 8)};
    const auto to_floats = [&](uint32_t pair) {
      return p.op.qkv.dtype == DType::bf16 ? unpack<bf16>(pair) : unpack<fp16>(pair);
    };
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
    wait_for_room();
#pragma unroll
    for (int tile = 0; tile < num_tiles; ++tile) {
      const uint2 upper = fours[0][tile], lower = fours[1][tile];
      to.tiles[tile][lane] = {to_fp16(upper.x), to_fp16(lower.x), to_fp16(upper.y), to_fp16(lower.y)};
    }
    if (lane == 0) to.scale = gain.inverse();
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

  template <class QueryAt>
  __device__ static Scores score(QueryAt query_at, const std::byte* keys) {
    Scores sums[2] = {};  // two chains of dependent products for each eight keys
#pragma unroll
    for (int tile = 0; tile < num_tiles; tile += 2) {
      uint32_t codes[4];
      load_matrices(codes, tile_row(keys, tile));
      const uint4 first = query_at(tile), second = query_at(tile + 1);
      const uint32_t queries[2][4] = {{first.x, first.y, first.z, first.w}, {second.x, second.y, second.z, second.w}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 pairs = is_fp8 ? fp8_to_fp16(codes[i]) : widen(codes[i], 0x3210);
        warp_product(sums[i / 2].values + i % 2 * 4, queries[i / 2], pairs.x, pairs.y);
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

  // One warp's work on a task.
  class Reader {
   public:
    __device__ Reader(const Parameters&, const AttentionTask&, const Queries& staged)
        : staged_(staged), query_scale_(staged.scale) {
#pragma unroll
      for (int tile = 0; tile < num_held; ++tile) held_[tile] = staged.tiles[tile][threadIdx.x % warp_threads];
      if (is_fp8) gain_.admit(1);
    }

    // `num_keys` counts from the strip to the task's end.
    template <class Edit>
    __device__ void attend(const Parameters& p, Granule& granule, int strip, int num_keys, bool /*ends_sequence*/,
                           OnlineSoftmax& softmax, Output& output, Edit edit) {
      const int lane = threadIdx.x % warp_threads;
      const std::byte* keys = granule.bytes + 2 * strip * strip_bytes(p);
      const std::byte* values = keys + strip_bytes(p);
      const Four scales = token_scales(p, values, num_keys);
      const float shrink = is_fp8 ? 1 : gain_.admit(fmaxf(fmaxf(scales[0], scales[1]), fmaxf(scales[2], scales[3])));
      Scores scores = score([&](int tile) { return tile < num_held ? held_[tile] : staged_.tiles[tile][lane]; }, keys);
      multiply(scores, token_scales(p, keys, strip_keys), query_scale_);
      edit(scores);
      softmax.weigh<0>(scores);
      if (__any_sync(0xffffffff, softmax.has_new_maximum() || shrink != 1)) softmax.correct(output, shrink);
      multiply(scores, scales, gain_.value());
      add_values(scores, values, num_keys, output);
    }

    __device__ float value_scale(const Parameters& p) const { return p.value_scale * gain_.inverse(); }

   private:
    static constexpr int num_held = std::min(num_tiles, 12);  // more would spill

    const Queries& staged_;
    uint4 held_[num_held];
    float query_scale_;
    Fp16Gain gain_;  // of the weights, which carry their values' scales
  };

  __device__ static void store_row(const Output& output, int half, float* to) {
#pragma unroll
    for (int tile = 0; tile < num_tiles; ++tile) {
      const float* x = output.values + 8 * tile + 2 * half;
      reinterpret_cast<float4*>(to)[4 * tile + threadIdx.x % 4] = {x[0], x[4], x[1], x[5]};
    }
  }
};

}  // namespace

void enqueue_codes_decode(Queue& queue, const AttentionParameters& p) {
  with_head_size(p.op.heads, [&]<int size> {
    if (p.op.cache.dtype == DType::fp8) return enqueue_decode<CodesCache<DType::fp8, size>>(queue, p);
    enqueue_decode<CodesCache<DType::int8, size>>(queue, p);
  });
}

}  // namespace tessera::cuda
