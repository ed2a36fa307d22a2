// The GEMM's inner loops, one for each way in which weights reach the tensor cores. Each `multiply` takes a tile's
// stages from a feed and leaves their sum, which is yet to be multiplied by `sum_scale`.
#pragma once

#include "tessera/tile/gemm/weight_blocks.h"
#include "tessera/tile/mma.cuh"

namespace tessera::tile::detail {

// A block in shared memory, with room for the most scales that its kind can have.
template <WeightKind kind, int max_scales_per_row>
struct alignas(BlockFormat{kind}.is_widened() ? 16 : 1024) SharedBlock {
  static constexpr BlockFormat format{kind, max_scales_per_row};
  unsigned char bytes[format.bytes()];

  template <class T>
  __device__ const auto& tile() const {
    return *reinterpret_cast<const SharedTile<T, mma_rows, format.depth()>*>(bytes);
  }

  // Two words of each of this thread's rows, in turn.
  __device__ uint4 words(int index) const {
    return reinterpret_cast<const uint4*>(bytes)[index * warpgroup_threads + threadIdx.x % warpgroup_threads];
  }

  // Of this thread's two rows.
  __device__ uint2 scales(int index) const {
    const int row = accumulator_coord(threadIdx.x % warpgroup_threads, 0).row;
    return *reinterpret_cast<const uint2*>(bytes + BlockFormat{kind}.scale_offset_bytes(row, index));
  }
};

// Weights and inputs of one type, both read from shared memory. FP8 sums stay on the tensor cores, which keep 14 bits
// of them: an error about a tenth of that of rounding the inputs.
template <WeightKind weight_kind, class T>
struct DirectProduct {
  static constexpr WeightKind kind = weight_kind;
  using Input = T;
  using Sum = std::conditional_t<std::same_as<T, int8_t>, int32_t, float>;
  using Block = SharedBlock<kind, 0>;
  static constexpr float sum_scale = 1;

  template <int rows, class Feed>
  __device__ static void multiply(Accumulator<rows, Sum>& sums, Feed& feed) {
    int previous = 0;
    for (int step = 0; step < feed.num_steps; ++step) {
      const int stage = feed.receive();
      start_product_transposed(sums, feed.block(stage).template tile<T>(), feed.input(stage), step > 0);
      wgmma_wait<1>();  // one product stays queued behind the one that runs
      if (step > 0) feed.release(previous);
      previous = stage;
    }
    finish_product<0>(sums);
    feed.release(previous);
  }
};

// Integer codes become 16-bit weights in registers, half a block at a time, while the other half is multiplied.
template <WeightKind weight_kind, Half T>
struct WideningProduct {
  static constexpr WeightKind kind = weight_kind;
  using Input = T;
  using Sum = float;
  using Block = SharedBlock<kind, 4>;

  // Instructions are the limit, so a code is made a number by a mask alone. In bf16 it is then a subnormal, worth
  // 2^-133 of itself, and the scale takes it to 2^-32 of the weight. fp16 has too little range for that: there the code
  // is set as the last bits of 1,024.
  static constexpr bool by_subnormals = std::same_as<T, bf16>;
  static constexpr float sum_scale = by_subnormals ? 0x1p32f : 1;

  // A block's 4 bytes for a group: its scale, and what undoes its zero point. For 4 bits in bf16 that is added by the
  // multiplication's own instruction, so it is rounded: exactly for the zero point 8, and else by 6% of a step at most.
  __device__ static uint32_t pack_scale(float scale, int zero_point) {
    const auto offset = static_cast<float>(kind == WeightKind::w8a16 ? zero_point + 128 : zero_point);
    if constexpr (!by_subnormals) return pack<T>(scale, 1024 + offset);
    scale = unpack<T>(pack<T>(scale, 0)).x;
    return pack<T>(scale * 0x1p101f, kind == WeightKind::w8a16 ? offset * 0x1p-133f : -offset * scale * 0x1p-32f);
  }

  template <int rows, class Feed>
  __device__ static void multiply(Accumulator<rows>& sums, Feed& feed) {
    uint32_t weights[2][16];
    int previous = 0;
    for (int step = 0; step < feed.num_steps; ++step) {
      const int stage = feed.receive();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        widen_half(weights[half], feed.block(stage), half, feed.scales_per_row);
        start_product_transposed(sums, weights[half], feed.input(stage), half, step > 0 || half > 0);
        wgmma_wait<1>();
        if (half == 0 && step > 0) feed.release(previous);
      }
      previous = stage;
    }
    finish_product<0>(sums);
    feed.release(previous);
  }

  using Pair = std::conditional_t<std::same_as<T, bf16>, __nv_bfloat162, __half2>;

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  // The weights of one register, from the codes at `place` in each half of a word. Two places share a shift.
  __device__ static uint32_t widen(uint32_t word, int place, uint32_t group) {
    const Pair both = as_pair(group), scale(both.x, both.x), zero(both.y, both.y);
    constexpr uint32_t base = by_subnormals ? 0 : 0x64006400;
    Pair weights;
    if constexpr (kind == WeightKind::w8a16) {
      weights = __hmul2(__hsub2(as_pair(mask_and_flip(word >> 8 * place, 0x00ff00ff, base | 0x00800080)), zero), scale);
    } else if constexpr (by_subnormals) {
      const Pair codes = as_pair(word >> place / 2 * 8 & (place % 2 == 0 ? 0x000f000f : 0x00f000f0));
      weights = __hfma2(codes, place % 2 == 0 ? scale : __hmul2(scale, as_pair(0x3d803d80)), zero);  // a sixteenth
    } else if (place % 2 == 0) {
      weights = __hmul2(__hsub2(as_pair(mask_and_flip(word >> place / 2 * 8, 0x000f000f, base)), zero), scale);
    } else {
      // Four bits higher, a code counts as itself in 64, which is 960 less.
      const Pair numbers = as_pair(mask_and_flip(word >> place / 2 * 8, 0x00f000f0, 0x54005400));
      weights = __hmul2(__hsub2(numbers, __hsub2(zero, as_pair(0x63806380))), scale);
    }
    return reinterpret_cast<const uint32_t&>(weights);
  }

 private:
  __device__ static void widen_half(uint32_t (&weights)[16], const Block& block, int half, int scales_per_row) {
    constexpr int bits = Block::format.code_bits(), registers_per_word = 16 / bits, loads = bits / 4;
    uint2 scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = block.scales((2 * half + i) * scales_per_row / 4);
#pragma unroll
    for (int load = 0; load < loads; ++load) {
      const uint4 words = block.words(half * loads + load);
#pragma unroll
      for (int i = 0; i < 2 * registers_per_word; ++i) {
        const int index = load * 2 * registers_per_word + i, place = i % registers_per_word;
        weights[2 * index] = widen((i < registers_per_word ? words.x : words.z), place, scales[index / 4].x);
        weights[2 * index + 1] = widen((i < registers_per_word ? words.y : words.w), place, scales[index / 4].y);
      }
    }
  }
};

// FP8 products of one block at a time, each added to fp32 sums with its own scale. While one warpgroup adds, the other
// has the tensor cores.
template <WeightKind weight_kind>
struct GroupedProduct {
  static constexpr WeightKind kind = weight_kind;
  using Input = fp8;
  using Sum = float;
  using Block = SharedBlock<kind, 1>;
  static constexpr float sum_scale = 1;

  // The bits of 0 to 15, read as fp8, are those numbers over 512. A zero point takes the scale's last four bits.
  __device__ static uint32_t pack_scale(float scale, int zero_point) {
    return kind == WeightKind::w4a8 ? (__float_as_uint(scale * 512) & ~15u) | zero_point : __float_as_uint(scale);
  }

  template <int rows, class Feed>
  __device__ static void multiply(Accumulator<rows>& sums, Feed& feed) {
    Accumulator<rows> part{};  // ptxas would hold undefined registers through the epilogue too
    sums = {};
    for (int step = 0; step < feed.num_steps; ++step) {
      const int stage = feed.receive();
      const Block& block = feed.block(stage);
      const uint2 scales = block.scales(0);
      if constexpr (kind == WeightKind::w4a8) {
        uint32_t weights[16];
        widen_block(weights, block, scales);
        start_product_transposed(part, weights, feed.input(stage), 0, false);
      } else {
        start_product_transposed(part, block.template tile<fp8>(), feed.input(stage), false);
      }
      finish_product<0>(part);
      feed.release(stage);
#pragma unroll
      for (int i = 0; i < sums.count; ++i) {
        sums.values[i] = fmaf(part.values[i], __uint_as_float(i / 2 % 2 == 0 ? scales.x : scales.y), sums.values[i]);
      }
    }
  }

 private:
  // Each byte's code less the zero point, as a sign and a magnitude: exact.
  __device__ static uint32_t widen(uint32_t codes, uint32_t zero_points) {
    codes &= 0x0f0f0f0f;
    return mask_and_flip(zero_points + 0x7f7f7f7f - codes, 0x80808080, __vabsdiffu4(codes, zero_points));
  }

  __device__ static void widen_block(uint32_t (&weights)[16], const Block& block, uint2 scales) {
    const uint32_t low_zeros = (scales.x & 15) * 0x01010101, high_zeros = (scales.y & 15) * 0x01010101;
#pragma unroll
    for (int load = 0; load < 2; ++load) {
      const uint4 words = block.words(load);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[8 * load + 2 * i] = widen((i < 2 ? words.x : words.z) >> i % 2 * 4, low_zeros);
        weights[8 * load + 2 * i + 1] = widen((i < 2 ? words.y : words.w) >> i % 2 * 4, high_zeros);
      }
    }
  }
};

}  // namespace tessera::tile::detail
