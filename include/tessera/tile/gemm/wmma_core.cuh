// The inner loop for Turing's tensor cores, through CUDA's WMMA functions.
#pragma once

#include <mma.h>

#include "tessera/tile/epilogue/finish.cuh"
#include "tessera/tile/gemm/stage_loader.cuh"

namespace tessera::tile::detail {

template <tile::GemmConfig config, int num_warps, class T, class Sum, bool a_along_depth, bool b_along_depth>
class WmmaCore {
  static constexpr int bits = element_bits<T>;
  static constexpr int side = bits < 8 ? 8 : 16, slice_depth = bits < 8 ? 128 / bits : 16;
  static constexpr int down = WarpGrid{config.tile, num_warps}.warp_tile().row / side;
  static constexpr int across = WarpGrid{config.tile, num_warps}.warp_tile().column / side;

  template <int rows, bool along_depth>
  using Operand = StagedOperand<T, StageLayout<rows, 512 / bits, bits, along_depth, 16>, along_depth>;

  using Packed = std::conditional_t<bits == 1, nvcuda::wmma::experimental::precision::b1,
                                    std::conditional_t<OneOf<T, int4_t>, nvcuda::wmma::experimental::precision::s4,
                                                       nvcuda::wmma::experimental::precision::u4>>;

  template <class Use, bool by_rows>
  using Fragment =
      nvcuda::wmma::fragment<Use, side, side, slice_depth, std::conditional_t<(bits < 8), Packed, T>,
                             std::conditional_t<by_rows, nvcuda::wmma::row_major, nvcuda::wmma::col_major>>;

 public:
  using OperandA = Operand<config.tile.row, a_along_depth>;
  using OperandB = Operand<config.tile.column, b_along_depth>;
  static constexpr int first_arch = 750, num_slices = OperandA::Stage::depth / slice_depth;
  static constexpr bool wants_vectors = true;

  struct Fragments {
    Fragment<nvcuda::wmma::matrix_a, a_along_depth> a[down];
    Fragment<nvcuda::wmma::matrix_b, !b_along_depth> b[across];
  };

  __device__ explicit WmmaCore(Coord origin) : origin_(origin) {
#pragma unroll
    for (int i = 0; i < down * across; ++i) nvcuda::wmma::fill_fragment(sums_[i / across][i % across], Sum{});
  }

  __device__ void load(Fragments& to, const unsigned char* a, const unsigned char* b, int slice) const {
    load_operand<typename OperandA::Stage>(to.a, a, origin_.row, slice);
    load_operand<typename OperandB::Stage>(to.b, b, origin_.column, slice);
  }

  __device__ void multiply(const Fragments& from) {
#pragma unroll
    for (int i = 0; i < down * across; ++i) {
      auto& sums = sums_[i / across][i % across];
      if constexpr (bits == 1) {
        nvcuda::wmma::bmma_sync(sums, from.a[i / across], from.b[i % across], sums);
      } else {
        nvcuda::wmma::mma_sync(sums, from.a[i / across], from.b[i % across], sums);
      }
    }
  }

  __device__ void put(SumChunk<Sum>& chunk, int index) const {
    constexpr int high = chunk_rows / side, wide = chunk_columns / side;
    const int row = index / (across / wide) * high, column = index % (across / wide) * wide;
#pragma unroll
    for (int i = 0; i < high * wide; ++i) {
      nvcuda::wmma::store_matrix_sync(&chunk.sums[i / wide * side][i % wide * side],
                                      sums_[row + i / wide][column + i % wide], chunk_stride,
                                      nvcuda::wmma::mem_row_major);
    }
  }

 private:
  template <class Stage, class Part, int count>
  __device__ static void load_operand(Part (&to)[count], const unsigned char* stage, int first_row, int slice) {
    const int start = Stage::offset({first_row, 0});
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const unsigned char* from = stage + Stage::advance(start, {i * side, slice * slice_depth});
      nvcuda::wmma::load_matrix_sync(to[i], reinterpret_cast<const T*>(from), Stage::line_bytes * 8 / bits);
    }
  }

  Coord origin_;
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, side, side, slice_depth, Sum> sums_[down][across];
};

}  // namespace tessera::tile::detail
