// Turns strips of an 8-bit cache into the 16-bit tiles that wgmma reads, for prefill.
#pragma once

#include "cuda/attention_task.cuh"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/warp_mma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::cuda {

// Four warps each fetch and widen a quarter of every block of keys or values. FP8 codes are exact in T, and the layer's
// scales are applied elsewhere; int8 codes are multiplied by their token's scale here.
template <Half T, int block_keys, int head_size>
class Widener {
  static constexpr int warp_keys = block_keys / 4;
  static constexpr int num_strips = warp_keys / strip_keys;
  static constexpr int num_stages = 3;

 public:
  static constexpr int lookahead = num_stages - 1;  // fetches that may run ahead of the block being widened

  struct Shared {
    alignas(
        16) std::byte strips[num_stages][num_strips][StripLayout::of({0, 0, head_size}, 0, DType::int8).strip_bytes];
    Ring<num_stages> ring;
  };

  __device__ Widener(const AttentionParameters& p, Shared& shared, int warp)
      : p_(p), shared_(shared), first_row_(warp * warp_keys) {}

  __device__ void fetch(const AttentionTask& task, int first_key, bool is_value) {
    const int key = first_key + first_row_;
    const bool exists = key < task.num_keys;
    const int page = exists ? task.page_of(p_.op, key) : 0, strip_bytes = p_.strips.strip_bytes;
    const std::byte* from = static_cast<const std::byte*>(p_.op.cache.data) +
                            p_.strips.strip(page, task.kv_head, key % p_.strips.page_size, is_value);
    task.wait_for_keys(key + warp_keys);
    if (Cursor<num_stages> cursor = fetched_; elect_one()) {
      const int stage = shared_.ring.acquire(cursor, exists ? num_strips * strip_bytes : 0);
#pragma unroll
      for (int i = 0; i < num_strips; ++i) {
        if (exists)
          bulk_load(shared_.strips[stage][i], from + 2 * i * strip_bytes, strip_bytes, shared_.ring.full(stage));
      }
    }
    fetched_.advance();
    __syncwarp();
  }

  // Takes the oldest fetch. Rows past the sequence's end get anything, and columns past the head's get zeros.
  __device__ void widen(SharedTile<T, block_keys, head_size>& tile) {
    const int stage = shared_.ring.receive(widened_), token = threadIdx.x % strip_keys;
#pragma unroll
    for (int i = 0; i < num_strips; ++i) {
      const std::byte* strip = shared_.strips[stage][i];
      const int row = first_row_ + i * strip_keys + token;
      if (p_.op.cache.dtype == DType::fp8) {
        widen_row(strip, tile, row, 0, [](uint32_t four) { return from_fp8(four); });
        continue;
      }
      // A stored byte becomes the float 2^15 + byte. With the scale cut to 15 bits, taking the excess off is exact.
      const auto bits = *reinterpret_cast<const uint32_t*>(strip + p_.strips.scale(token));
      const float scale = __uint_as_float((bits + 0x100) & 0xfffffe00), excess = scale * (0x1p15f + 128);
      widen_row(strip, tile, row, int8_code_bias, [&](uint32_t four) {
        const auto element = [&](int byte) {
          return fmaf(__uint_as_float(__byte_perm(four, 0x47000000, 0x7404 + 16 * byte)), scale, -excess);
        };
        return uint2{pack<T>(element(0), element(1)), pack<T>(element(2), element(3))};
      });
    }
    fence_async_proxy();
    __syncwarp();
    shared_.ring.release(stage);
  }

 private:
  __device__ static uint2 from_fp8(uint32_t four) {
    const uint2 pairs = fp8_to_fp16(four);
    const float2 low = unpack<fp16>(pairs.x), high = unpack<fp16>(pairs.y);
    return std::same_as<T, fp16> ? pairs : uint2{pack<T>(low.x, low.y), pack<T>(high.x, high.y)};
  }

  // Each half of the warp takes every other tile of the strip.
  template <class Convert>
  __device__ void widen_row(const std::byte* strip, SharedTile<T, block_keys, head_size>& tile, int row, uint32_t zeros,
                            Convert convert) const {
    constexpr int step = 2 * StripLayout::tile_columns, in_flight = head_size == 64 ? 2 : 4;
#pragma unroll 1
    for (int done = 0; done < head_size; done += in_flight * step) {
      const int first = done + threadIdx.x % warp_threads / strip_keys * StripLayout::tile_columns;
      uint4 codes[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const auto* from =
            reinterpret_cast<const uint4*>(strip + threadIdx.x % warp_threads * 16 + (done + i * step) * strip_keys);
        codes[i] = first + i * step < p_.op.heads.size ? *from : uint4{zeros, zeros, zeros, zeros};
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const auto store = [&](int column, uint2 low, uint2 high) {
          *reinterpret_cast<uint4*>(tile.at(row, column)) = {low.x, low.y, high.x, high.y};
        };
        store(first + i * step, convert(codes[i].x), convert(codes[i].y));
        store(first + i * step + 8, convert(codes[i].z), convert(codes[i].w));
      }
    }
  }

  const AttentionParameters& p_;
  Shared& shared_;
  int first_row_;
  Cursor<num_stages> fetched_, widened_;
};

}  // namespace tessera::cuda
