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
  static constexpr int64_t past_end = -1, behind_window = -2;
  using Tile = SharedTile<T, block_keys, head_size>;

 public:
  static constexpr int lookahead = num_stages - 1;  // fetches that may run ahead of the block being widened

  struct Shared {
    alignas(
        16) std::byte strips[num_stages][num_strips][StripLayout::of({0, 0, head_size}, 0, DType::int8).strip_bytes];
    Ring<num_stages> ring;
  };

  // Columns past the head's size are never fetched. They meet the queries' zeros, so they must be finite.
  __device__ Widener(const AttentionParameters& p, Shared& shared, int warp)
      : p_(p), shared_(shared), first_row_(warp * warp_keys) {
    if (p.op.heads.size < head_size) clear(shared.strips, sizeof shared.strips);
  }

  // A task's tiles are K0, then K1 and V0, K2 and V1, ..., then the last V. They are fetched in that order.
  __device__ void fetch(const AttentionTask& task, int tile, int num_tiles) {
    if (tile % warp_threads == 0) offset_ = offset_of(task, tile + lane(), num_tiles);
    const int64_t offset = __shfl_sync(0xffffffff, offset_, tile % warp_threads);
    const std::byte* from = static_cast<const std::byte*>(p_.op.cache.data) + offset;
    const bool exists = offset >= 0;
    if (offset == behind_window) clear(shared_.strips[fetched_.stage], sizeof shared_.strips[0]);
    const int strip_bytes = p_.strips.strip_bytes;
    task.wait_for_keys(task.first_key + ((tile + 1) / 2 + 1) * block_keys);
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

  // Takes the oldest fetch. Rows past the sequence's end get anything.
  __device__ void widen(Tile& tile) {
    const int stage = shared_.ring.receive(widened_);
    if (p_.op.cache.dtype == DType::fp8) {
      widen_strips<false>(stage, tile);
    } else {
      widen_strips<true>(stage, tile);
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

  __device__ static int lane() { return threadIdx.x % warp_threads; }

  __device__ static void clear(void* strips, int bytes) {
#pragma unroll 1
    for (int i = lane(); i < bytes / 16; i += warp_threads) static_cast<uint4*>(strips)[i] = {};
    fence_async_proxy();
    __syncwarp();
  }

  // Of this warp's first strip of a tile, in the cache; negative if there is none to fetch.
  __device__ int64_t offset_of(const AttentionTask& task, int tile, int num_tiles) const {
    const bool is_value = tile == num_tiles - 1 || (tile > 0 && tile % 2 == 0);
    const int key = task.first_key + (is_value ? tile - 1 : tile + 1) / 2 * block_keys + first_row_;
    if (tile >= num_tiles || key >= task.num_keys) return past_end;
    if (task.is_behind_window(p_.op, key)) return behind_window;
    return p_.strips.strip(task.page_of(p_.op, key), task.kv_head, key % p_.strips.page_size, is_value);
  }

  // A stored byte becomes the float 2^15 + byte. With the scale cut to 15 bits, taking the excess off is exact.
  __device__ static uint2 from_int8(uint32_t four, uint32_t scale_bits) {
    const float scale = __uint_as_float((scale_bits + 0x100) & 0xfffffe00), excess = scale * (0x1p15f + 128);
    const auto element = [&](int byte) {
      return fmaf(__uint_as_float(__byte_perm(four, 0x47000000, 0x7404 + 16 * byte)), scale, -excess);
    };
    return {pack<T>(element(0), element(1)), pack<T>(element(2), element(3))};
  }

  // Goes by pieces of one strip and 64 columns, reading one piece ahead. A lane takes one token, and each half of the
  // warp every other 16 columns.
  template <bool is_int8>
  __device__ void widen_strips(int stage, Tile& tile) const {
    constexpr unsigned num_panels = head_size / Tile::panel_columns, num_pieces = num_strips * num_panels;
    struct Piece {
      uint4 codes[2];
      uint32_t scale_bits;
    };
    const auto read = [&](unsigned index) {
      const std::byte* strip = shared_.strips[stage][index / num_panels];
      const auto* codes = reinterpret_cast<const uint4*>(strip) + index % num_panels * 2 * warp_threads + lane();
      return Piece{{codes[0], codes[warp_threads]},
                   is_int8 ? *reinterpret_cast<const uint32_t*>(strip + p_.strips.scale(lane())) : 0};
    };
    // Within a panel, the swizzle is an exclusive or with the column.
    const int own = typename Tile::Layout{}({first_row_ + lane() % strip_keys, lane() / strip_keys * 16});
    Piece next = read(0);
#pragma unroll 1
    for (unsigned index = 0; index < num_pieces; ++index) {
      const Piece piece = next;
      next = read((index + 1) % num_pieces);
      const auto store = [&](int column, uint32_t first, uint32_t second) {
        const uint2 low = is_int8 ? from_int8(first, piece.scale_bits) : from_fp8(first);
        const uint2 high = is_int8 ? from_int8(second, piece.scale_bits) : from_fp8(second);
        T* to = tile.box(index / num_panels * strip_keys, index % num_panels) + (own ^ column);
        *reinterpret_cast<uint4*>(to) = {low.x, low.y, high.x, high.y};
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        store(32 * i, piece.codes[i].x, piece.codes[i].y);
        store(32 * i + 8, piece.codes[i].z, piece.codes[i].w);
      }
    }
  }

  const AttentionParameters& p_;
  Shared& shared_;
  int first_row_;
  int64_t offset_ = 0;  // each lane looks up one of 32 tiles, so that they cost one latency
  Cursor<num_stages> fetched_, widened_;
};

}  // namespace tessera::cuda
