// The inner loop without tensor cores. Operands reach shared memory in the sums' type, so it serves any that convert.
#pragma once

#include "tessera/tile/epilogue/finish.cuh"
#include "tessera/tile/gemm/stage_loader.cuh"

namespace tessera::tile::detail {

// sum += a * b, where either may be conjugated, or the product may be of bits that differ.
template <tile::GemmConfig config, class Sum>
__device__ inline void multiply_add(Sum& sum, Sum a, Sum b) {
  if constexpr (config.xor_bits) {
    sum += a != b;
  } else if constexpr (is_complex<Sum>) {
    if (config.conjugate_a) a = conjugate(a);
    if (config.conjugate_b) b = conjugate(b);
    sum.real += a.real * b.real, sum.imag += a.real * b.imag;
    sum.real -= a.imag * b.imag, sum.imag += a.imag * b.real;
  } else {
    sum += a * b;
  }
}

// A warp's lanes stand four by eight, and each has four by four of every chunk's sums.
template <tile::GemmConfig config, int num_warps, class Sum, bool a_along_depth, bool b_along_depth>
class SimtCore {
  using Part = PartOf<Sum>;
  static constexpr int bits = element_bits<Part>;
  static constexpr int rows = WarpGrid{config.tile, num_warps}.warp_tile().row / 4;
  static constexpr int columns = WarpGrid{config.tile, num_warps}.warp_tile().column / 8;

 public:
  using OperandA = StagedOperand<Sum, SimtStage<config.tile.row, bits>, a_along_depth>;
  using OperandB = StagedOperand<Sum, SimtStage<config.tile.column, bits>, b_along_depth>;
  static constexpr int first_arch = 0, num_slices = OperandA::Stage::depth;
  static constexpr bool wants_vectors = false;

  struct Fragments {
    Sum a[rows], b[columns];
  };

  __device__ explicit SimtCore(Coord origin) : first_(origin + corner()) {}

  __device__ void load(Fragments& to, const unsigned char* a, const unsigned char* b, int slice) const {
    load_operand<typename OperandA::Stage, chunk_rows>(to.a, a, {first_.row, slice});
    load_operand<typename OperandB::Stage, chunk_columns>(to.b, b, {first_.column, slice});
  }

  __device__ void multiply(const Fragments& from) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
#pragma unroll
      for (int i = 0; i < columns; ++i) {
        const int column = row % 2 == 0 ? i : columns - 1 - i;
        multiply_add<config>(sums_[row][column], from.a[row], from.b[column]);
      }
    }
  }

  // One at a time: a wider store would tie the sums to neighbouring registers, whose banks then collide in multiply().
  __device__ void put(SumChunk<Sum>& chunk, int index) const {
    const int row = index / (columns / 4) * 4, column = index % (columns / 4) * 4;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      auto* to = reinterpret_cast<volatile Part*>(&chunk.sums[corner().row + i / 4][corner().column + i % 4]);
#pragma unroll
      for (int plane = 0; plane < OperandA::planes; ++plane) {
        to[plane] = part_of(sums_[row + i / 4][column + i % 4], plane);
      }
    }
  }

 private:
  __device__ static Coord corner() {
    const int lane = threadIdx.x % warp_threads;
    return {lane / 2 % 4 * 4, (lane / 8 * 2 + lane % 2) * 4};
  }

  template <class Stage, int spacing, int count>
  __device__ static void load_operand(Sum (&to)[count], const unsigned char* stage, Coord at) {
#pragma unroll
    for (int first = 0; first < count; first += 4) {
      const unsigned char* from = stage + at.row * sizeof(Part) + Stage::offset({first / 4 * spacing, at.column});
      const auto real = Packet<Part, 4>::load(from);
      if constexpr (is_complex<Sum>) {
        const auto imag = Packet<Part, 4>::load(from + Stage::bytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) to[first + i] = {real[i], imag[i]};
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) to[first + i] = real[i];
      }
    }
  }

  Coord first_;
  Sum sums_[rows][columns] = {};
};

}  // namespace tessera::tile::detail
