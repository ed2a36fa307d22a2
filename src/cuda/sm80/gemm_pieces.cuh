// How each kind of weight reaches mma.sync. A piece is the part of a weight block that meets 128 bytes of each input
// row: all of it or, where codes meet 16-bit inputs, a half. A warpgroup fetches a piece, and each of its warps
// multiplies 16 of the rows, as wgmma does.
#pragma once

#include "cuda/sm80/pipeline.cuh"
#include "tessera/tile/arch/mma_sync.cuh"
#include "tessera/tile/gemm/products.cuh"

namespace tessera::cuda {

__device__ inline unsigned thread_in_warpgroup() { return threadIdx.x % warpgroup_threads; }

// By one warpgroup.
template <int count>
__device__ inline void fetch_run(uint4 (&to)[count], const char* from) {
#pragma unroll
  for (int i = 0; i < count; i += warpgroup_threads) {
    copy_async(to + thread_in_warpgroup() + i, from + 16 * thread_in_warpgroup() + 16 * i);
  }
}

// Weights of the inputs' own type.
template <class T>
struct DirectPiece {
  using Input = T;
  static constexpr int per_block = 1;
  static constexpr float sum_scale = 1;

  uint4 chunks[mma_rows * 8];

  __device__ void fetch(const char* block, BlockFormat, int) { fetch_run(chunks, block); }

  // A thread's view of a piece. It gives the left operand of each of the piece's four products.
  struct Reader {
    TilePlace<mma_rows> place;

    __device__ Reader(DirectPiece& piece, BlockFormat)
        : place(left_place<mma_rows>(&piece, thread_in_warpgroup() / warp_threads * 16)) {}

    __device__ void read(uint32_t (&weights)[4], int index) const {
      load_matrices(weights, place.moved(0, 32 * index));
    }
  };
};

// The group scales of the two quarters of a block that make a piece, for each thread's two rows.
struct PieceScales {
  uint2 of_rows[2][mma_rows / 2];

  __device__ void fetch(const char* scales, int scales_per_row, int half) {
    const unsigned thread = thread_in_warpgroup(), index = (2 * half + thread / 16) * scales_per_row / 4;
    if (thread < warp_threads)
      copy_async(&of_rows[0][0] + 2 * thread, scales + index * mma_rows * 4 + thread % 16 * 16);
  }

  __device__ uint2 operator[](int quarter) const { return of_rows[quarter][thread_in_warpgroup() / 4]; }
};

// Integer codes, widened as on Hopper.
template <WeightKind kind, Half T>
struct IntegerPiece {
  using Input = T;
  using Widening = WideningProduct<kind, T>;
  static constexpr int per_block = 2;
  static constexpr float sum_scale = Widening::sum_scale;
  static constexpr int code_bytes = BlockFormat{kind}.code_bytes();
  static constexpr int num_loads = BlockFormat{kind}.code_bits() / 4;

  uint4 words[num_loads * warpgroup_threads];
  PieceScales scales;

  __device__ void fetch(const char* block, BlockFormat format, int half) {
    fetch_run(words, block + half * sizeof words);
    scales.fetch(block + code_bytes, format.scales_per_row, half);
  }

  struct Reader {
    uint4 words[num_loads];
    uint2 scales[2];

    __device__ Reader(IntegerPiece& piece, BlockFormat) : scales{piece.scales[0], piece.scales[1]} {
#pragma unroll
      for (int i = 0; i < num_loads; ++i) words[i] = piece.words[i * warpgroup_threads + thread_in_warpgroup()];
    }

    __device__ void read(uint32_t (&weights)[4], int index) const {
      constexpr int per_word = 4 / num_loads;  // registers
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int word = (2 * index + i) / per_word, place = (2 * index + i) % per_word;
        const uint4 four = words[word / 2];
        weights[2 * i] = Widening::widen(word % 2 == 0 ? four.x : four.z, place, scales[index / 2].x);
        weights[2 * i + 1] = Widening::widen(word % 2 == 0 ? four.y : four.w, place, scales[index / 2].y);
      }
    }
  };
};

// FP8 codes, which become 16-bit weights. A group's scale is rounded to T and applied there; a row's is left for the
// sums.
template <Half T>
struct Fp8Piece {
  using Input = T;
  using Pair = std::conditional_t<std::same_as<T, bf16>, __nv_bfloat162, __half2>;
  using Layout = Swizzled<mma_rows, 1, 64>;
  static constexpr int per_block = 2;
  // This leaves bf16 room for large scales.
  static constexpr float sum_scale = std::same_as<T, bf16> ? 0x1p24f : 1;
  static constexpr float gain = fp8_shortfall<T> / sum_scale;

  alignas(16) char codes[mma_rows * 64];
  PieceScales scales;

  __device__ void fetch(const char* block, BlockFormat format, int half) {
    const int row = thread_in_warpgroup() / 4, column = threadIdx.x % 4 * 16;
    const char* from = block + Swizzled<mma_rows, 1>{}({row, 64 * half + column});
#pragma unroll
    for (int i = 0; i < mma_rows; i += 32) copy_async(codes + Layout{}({row, column}) + i * 64, from + i * 128);
    if (format.scales_per_row > 0) scales.fetch(block + 2 * sizeof codes, 1, half);
  }

  struct Reader {
    const char* codes;
    int offset;
    uint32_t factors[2];

    __device__ Reader(Fp8Piece& piece, BlockFormat format)
        : codes(piece.codes),
          offset(Layout{}({accumulator_coord(thread_in_warpgroup(), 0).row, static_cast<int>(threadIdx.x & 2) * 2})) {
      const uint2 bits = piece.scales[0];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float factor = format.scales_per_row > 0 ? __uint_as_float(i == 0 ? bits.x : bits.y) * gain : gain;
        factors[i] = pack<T>(factor, factor);
      }
    }

    __device__ void read(uint32_t (&weights)[4], int index) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* four =
            reinterpret_cast<const uint32_t*>(codes + (offset ^ 16 * index) + i % 2 * 8 * 64 + i / 2 * 8);
        const uint32_t small = fp8_pair_as<T>(*four, threadIdx.x % 2 * 2);
        const Pair pair = __hmul2(reinterpret_cast<const Pair&>(small), reinterpret_cast<const Pair&>(factors[i % 2]));
        weights[i] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
  };
};

// Adds the products of two pieces and a warpgroup's input rows.
template <class Piece, int rows, class Sum>
__device__ inline void multiply_pieces(Accumulator<rows, Sum> (&sums)[2], Piece (&pieces)[2], void* in,
                                       BlockFormat format) {
  using T = typename Piece::Input;
  constexpr MmaType type = std::same_as<T, bf16> ? MmaType::bf16 : std::same_as<T, fp16> ? MmaType::f16 : MmaType::s8;
  using Reader = typename Piece::Reader;
  const Reader readers[2] = {{pieces[0], format}, {pieces[1], format}};
  const auto place = right_place<rows>(in, 0);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    uint32_t weights[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // The tallest tile has no registers in which to hold a whole piece.
      (rows > 64 ? Reader(pieces[i], format) : readers[i]).read(weights[i], index);
    }
#pragma unroll
    for (int row = 0; row < rows; row += 16) {
      uint32_t inputs[4];
      load_matrices(inputs, place.moved(row, 32 * index));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma_sync<type>(sums[i / 2].values + row / 2 + i % 2 * 4, weights[i / 2], inputs[i % 2 * 2],
                       inputs[i % 2 * 2 + 1]);
      }
    }
  }
}

// Tensor cores would round fp32 operands, so each thread works out the sums that it holds.
template <int rows>
__device__ inline void multiply_pieces(Accumulator<rows> (&sums)[2], DirectPiece<float> (&pieces)[2], void* in,
                                       BlockFormat) {
  const Coord corner = accumulator_coord(thread_in_warpgroup(), 0);
#pragma unroll 1
  for (int byte = 0; byte < 128; byte += 16) {
    float4 weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] =
          *reinterpret_cast<float4*>(TilePlace<mma_rows>(pieces + i / 2, corner.row, byte).moved(i % 2 * 8, 0));
    }
#pragma unroll
    for (int row = 0; row < rows / 4; ++row) {
      const float4 input =
          *reinterpret_cast<float4*>(TilePlace<rows>(in, corner.column + row % 2, byte).moved(row / 2 * 8, 0));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        add_products(sums[i / 2].values[row / 2 * 4 + i % 2 * 2 + row % 2], weights[i], input);
    }
  }
}

}  // namespace tessera::cuda
