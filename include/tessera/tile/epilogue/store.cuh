// Takes a GEMM's sums from registers, through the epilogue, to the output. The accumulators hold the output
// transposed: their rows are its columns.
#pragma once

#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/epilogue/epilogues.cuh"
#include "tessera/tile/mma.cuh"

namespace tessera::tile::detail {

// An optional 8-bit copy of the output, all of one scale.
struct OutputCodes {
  uint8_t* data = nullptr;
  int64_t stride = 0;
  float factor = 1;    // from a value to its code
  bool is_fp8 = true;  // or int8

  __device__ uint32_t encode(float a, float b, float c, float d) const {
    a *= factor, b *= factor, c *= factor, d *= factor;
    return is_fp8 ? pack_fp8(a, b, c, d) : pack_int8(a, b, c, d);
  }
};

enum class OutputType : uint8_t { fp32, bf16, fp16 };

struct GemmOutput {
  void* data = nullptr;  // may be null if there are codes
  OutputType type = OutputType::bf16;
  int32_t num_rows = 0;
  int32_t num_columns = 0;
  int64_t stride = 0;
  bool gated = false;  // each column is the product of two of the weight's; see gated_column()
  OutputCodes codes;

  __device__ bool is_only_halves() const { return type != OutputType::fp32 && codes.data == nullptr; }
};

// The tile's origin is the accumulator's corner, as an output row and a column of the packed weight. A gated result is
// in `low`.
template <int width, class Epilogue>
__device__ inline ColumnPair<width / 4> apply_epilogue(const Accumulator<width>& sums, const GemmTile& tile, bool gated,
                                                       const Epilogue& epilogue) {
  const Coord corner = accumulator_coord(threadIdx.x % warpgroup_threads, 0);
  ColumnPair<width / 4> pair;
  pair.first_row = tile.origin.row + corner.column;
  pair.end_row = tile.end_row;
  pair.column = tile.origin.column + corner.row;
  pair.gated = gated;
#pragma unroll
  for (int i = 0; i < width / 4; ++i) {
    pair.low[i] = sums.values[i / 2 * 4 + i % 2];
    pair.high[i] = sums.values[i / 2 * 4 + i % 2 + 2];
  }
  epilogue(pair);
  if (gated) {
#pragma unroll
    for (int i = 0; i < width / 4; ++i) pair.low[i] *= pair.high[i];
  }
  return pair;
}

// `convert` takes a low and a high value to their bits.
template <class Bits, int count, class Convert>
__device__ inline void store_elements(const ColumnPair<count>& pair, Bits* to, int64_t stride, int32_t num_columns,
                                      Convert convert) {
  const int32_t column = pair.low_index();
  const bool has_low = column < num_columns, has_high = !pair.gated && column + 8 < num_columns;
  stride = unforeseen(stride);
  to += pair.first_row * stride + column;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const uint2 bits = convert(pair.low[i], pair.high[i]);
    if (pair.row(i) < pair.end_row && has_low) to[0] = static_cast<Bits>(bits.x);
    if (pair.row(i) < pair.end_row && has_high) to[8] = static_cast<Bits>(bits.y);
    to += (i % 2 == 0 ? 1 : 7) * stride;
  }
}

// Straight from registers: the shortest way for a few rows.
template <int count>
__device__ inline void store_halves(const ColumnPair<count>& pair, const GemmOutput& out) {
  store_elements(pair, static_cast<uint16_t*>(out.data), out.stride, out.num_columns, [&](float low, float high) {
    const uint32_t both = pack(out.type == OutputType::bf16, low, high);
    return uint2{both, both >> 16};
  });
}

// The same, for any output. fp32 leaves in whole sectors.
template <int count>
__device__ inline void store_directly(const ColumnPair<count>& pair, const GemmOutput& out) {
  if (out.codes.data != nullptr) {
    store_elements(pair, out.codes.data, out.codes.stride, out.num_columns, [&](float low, float high) {
      // Through 16 bits, as a large tile's codes must go, so that every tile gives the same ones.
      const bool is_bf16 = out.type != OutputType::fp16;
      const float2 rounded = unpack(is_bf16, pack(is_bf16, low, high));
      const uint32_t both = out.codes.encode(rounded.x, rounded.y, 0, 0);
      return uint2{both, both >> 8};
    });
  }
  if (out.type == OutputType::fp32) {
    store_elements(pair, static_cast<uint32_t*>(out.data), out.stride, out.num_columns,
                   [](float low, float high) { return uint2{__float_as_uint(low), __float_as_uint(high)}; });
  } else if (out.data != nullptr) {
    store_halves(pair, out);
  }
}

// One warpgroup's way out for large tiles: stmatrix transposes 64 rows into one buffer while TMA drains the other.
class StagedStore {
 public:
  static constexpr int chunk_rows = 64;

  // Codes, and the last rows of an expert, leave eight columns at a time.
  __device__ static bool can_store(const GemmOutput& out, bool has_experts) {
    return out.type != OutputType::fp32 && (out.num_columns % 8 == 0 || (out.codes.data == nullptr && !has_experts));
  }

  // `turn` is the buffer that this warpgroup used last.
  __device__ void store(const ColumnPair<chunk_rows / 4>& pair, const GemmTile& chunk, const GemmOutput& out,
                        const CUtensorMap& map, int barrier, int& turn) {
    const int thread = threadIdx.x % warpgroup_threads;
    Buffer& buffer = buffers_[turn ^= 1];
    if (thread == 0) tma_wait_for_store_reads<1>();
    sync_threads(barrier, warpgroup_threads);
    transpose_into(buffer, pair, out.type == OutputType::bf16);
    fence_async_proxy();
    sync_threads(barrier, warpgroup_threads);
    const int32_t first_column = pair.gated ? chunk.origin.column / 2 : chunk.origin.column;
    // TMA stops only at the end of the whole output.
    const bool by_tma =
        out.data != nullptr && (chunk.origin.row + chunk_rows <= chunk.end_row || chunk.end_row == out.num_rows);
    if (thread == 0) {
      if (by_tma) tma_store(map, {first_column, chunk.origin.row, 0}, &buffer);
      tma_commit_stores();
    }
    if (!by_tma || out.codes.data != nullptr)
      copy_out(buffer, {chunk.origin.row, first_column}, chunk.end_row, out, !by_tma && out.data != nullptr);
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void drain() {
    if (threadIdx.x % warpgroup_threads == 0) tma_wait_for_store_reads<0>();
  }

 private:
  union Buffer {
    SharedTile<uint16_t, chunk_rows, 64> plain;
    SharedTile<uint16_t, chunk_rows, 32, 64> gated;
  };

  __device__ static void transpose_into(Buffer& buffer, const ColumnPair<chunk_rows / 4>& pair, bool is_bf16) {
    const int warp = threadIdx.x % warpgroup_threads / warp_threads, lane = threadIdx.x % warp_threads;
    const auto low = [&](int row) { return pack(is_bf16, pair.low[row / 4], pair.low[row / 4 + 1]); };
    const auto high = [&](int row) { return pack(is_bf16, pair.high[row / 4], pair.high[row / 4 + 1]); };
    if (pair.gated) {
#pragma unroll
      for (int row = 0; row < chunk_rows; row += 32) {
        store_matrices_transposed(buffer.gated.at(row + lane, warp * 8), low(row), low(row + 8), low(row + 16),
                                  low(row + 24));
      }
    } else {
#pragma unroll
      for (int row = 0; row < chunk_rows; row += 16) {
        store_matrices_transposed(buffer.plain.at(row + lane / 16 * 8 + lane % 8, warp * 16 + lane / 8 % 2 * 8),
                                  low(row), high(row), low(row + 8), high(row + 8));
      }
    }
  }

  // stmatrix cannot transpose bytes, so codes are made from the 16-bit copy.
  __device__ static void copy_out(Buffer& buffer, Coord origin, int32_t end_row, const GemmOutput& out,
                                  bool halves_too) {
    const int thread = threadIdx.x % warpgroup_threads, shift = out.gated ? 2 : 3;
    const int column = (thread & ((1 << shift) - 1)) * 8;
    if (origin.column + column >= out.num_columns) return;
    const bool is_bf16 = out.type == OutputType::bf16;
#pragma unroll 1
    for (int row = thread >> shift; row < min(chunk_rows, end_row - origin.row); row += warpgroup_threads >> shift) {
      const uint4 bits =
          *reinterpret_cast<uint4*>(out.gated ? buffer.gated.at(row, column) : buffer.plain.at(row, column));
      if (halves_too) {
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(out.data) + (origin.row + row) * out.stride + origin.column +
                                  column) = bits;
      }
      if (out.codes.data == nullptr) continue;
      const float2 a = unpack(is_bf16, bits.x), b = unpack(is_bf16, bits.y);
      const float2 c = unpack(is_bf16, bits.z), d = unpack(is_bf16, bits.w);
      *reinterpret_cast<uint2*>(out.codes.data + (origin.row + row) * out.codes.stride + origin.column + column) = {
          out.codes.encode(a.x, a.y, b.x, b.y), out.codes.encode(c.x, c.y, d.x, d.y)};
    }
  }

  Buffer buffers_[2];
};

}  // namespace tessera::tile::detail
