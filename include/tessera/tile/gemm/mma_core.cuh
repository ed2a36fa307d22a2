// The sm_80 inner loop: ldmatrix and mma.sync, for every type that tensor cores multiply.
#pragma once

#include "tessera/tile/arch/mma_sync_fp16.cuh"
#include "tessera/tile/arch/warp_mma.cuh"
#include "tessera/tile/epilogue/finish.cuh"
#include "tessera/tile/gemm/stage_loader.cuh"

namespace tessera::tile::detail {

template <tile::GemmConfig config, int num_warps, class A, class B, class Sum, bool a_along_depth, bool b_along_depth>
class MmaCore {
  static constexpr int bits = element_bits<PartOf<A>>, planes = is_complex<Sum> ? 2 : 1;
  static constexpr MmaType a_type = mma_type<PartOf<A>, config.xor_bits>, b_type = mma_type<PartOf<B>, config.xor_bits>;
  static constexpr int down = WarpGrid{config.tile, num_warps}.warp_tile().row / 16;
  static constexpr int across = WarpGrid{config.tile, num_warps}.warp_tile().column / 16;
  static constexpr bool half_sums = std::is_same_v<Sum, fp16>;
  // FP8 instructions may keep fewer bits of a sum than fp32 has. Chips before Ada lack them, and Hopper emulates them.
  static constexpr bool widens =
      bits == 8 && !is_integer<A> && (!config.fast_sums || compiled_arch < 890 || compiled_arch == 900);

  using Word = std::conditional_t<bits == 64, double, uint32_t>;
  static constexpr int num_words = 16 / sizeof(Word);

 public:
  using OperandA = StagedOperand<A, MmaStage<config.tile.row, bits, a_along_depth, planes == 2>, a_along_depth>;
  using OperandB = StagedOperand<B, MmaStage<config.tile.column, bits, b_along_depth, planes == 2>, b_along_depth>;
  static constexpr int first_arch = 800, num_slices = OperandA::Stage::depth * bits / 256;
  static constexpr bool wants_vectors = true;

  struct Fragments {
    Word a[planes][down][num_words], b[planes][across][num_words];
  };

  __device__ explicit MmaCore(Coord origin)
      : a_start_(start<typename OperandA::Stage, false>(origin.row)),
        b_start_(start<typename OperandB::Stage, true>(origin.column)) {}

  __device__ void load(Fragments& to, const unsigned char* a, const unsigned char* b, int slice) const {
    load_operand<typename OperandA::Stage, false>(to.a, a, a_start_, slice);
    load_operand<typename OperandB::Stage, true>(to.b, b, b_start_, slice);
  }

  __device__ void multiply(const Fragments& from) {
    add_products(0, from.a[0], from.b[0], false);
    if constexpr (planes == 2) {
      add_products(1, from.a[0], from.b[1], config.conjugate_b);
      add_products(0, from.a[1], from.b[1], config.conjugate_a == config.conjugate_b);
      add_products(1, from.a[1], from.b[0], config.conjugate_a);
    }
  }

  __device__ void put(SumChunk<Sum>& chunk, int index) const {
    const int row = index / (across / 2), first = index % (across / 2) * 16;
    chunk.put_accumulators([&](int i) -> Sum {
      if constexpr (half_sums) {
        return __ushort_as_half(sums_[0][row][(first + i) / 2] >> i % 2 * 16);
      } else if constexpr (planes == 2) {
        return {sums_[0][row][first + i], sums_[1][row][first + i]};
      } else {
        return sums_[0][row][first + i];
      }
    });
  }

 private:
  using Register = std::conditional_t<half_sums, uint32_t, PartOf<Sum>>;
  static constexpr int tile_registers = half_sums ? 2 : 4;  // of 16 by 8 sums

  template <class Stage, bool is_b>
  __device__ static int start(int first_row) {
    return Stage::offset(fragment_lane<Stage, is_b>(threadIdx.x % warp_threads) + Coord{first_row, 0});
  }

  template <class Stage, bool is_b, int count>
  __device__ static void load_operand(Word (&to)[planes][count][num_words], const unsigned char* stage, int own,
                                      int slice) {
#pragma unroll
    for (int n = 0; n < planes * count; ++n) {
      const int plane = n / count, i = n % count;
      const unsigned char* from = stage + plane * Stage::bytes + Stage::advance(own, {16 * i, slice * 256 / bits});
      if constexpr (!Stage::is_swizzled) {
#pragma unroll
        for (int word = 0; word < num_words; ++word) {
          const Coord quarter = bits == 64 ? Coord{8 * word, 0} : fragment_quarter<bits, is_b>(word);
          to[plane][i][word] = *reinterpret_cast<const Word*>(from + Stage::offset(quarter));
        }
      } else if constexpr (Stage::depth_major) {
        load_matrices(to[plane][i], from);
      } else {
        load_matrices_transposed(to[plane][i], from);
      }
    }
  }

  __device__ static Word negated(Word word) {
    if constexpr (bits == 64) {
      return -word;
    } else {
      return word ^ (bits == 16 ? 0x80008000 : 0x80000000);
    }
  }

  // Back and forth, so that each instruction shares an operand with the one before.
  __device__ void add_products(int plane, const Word (&a)[down][num_words], const Word (&b)[across][num_words],
                               bool negate) {
#pragma unroll
    for (int column = 0; column < 2 * across; ++column) {
      Word right[num_words / 2];
#pragma unroll
      for (int i = 0; i < num_words / 2; ++i) {
        const Word word = b[column / 2][column % 2 * (num_words / 2) + i];
        right[i] = negate ? negated(word) : word;
      }
#pragma unroll
      for (int i = 0; i < down; ++i) {
        const int row = column % 2 == 0 ? i : down - 1 - i;
        Register* sums = sums_[plane][row] + column * tile_registers;
        if constexpr (bits == 64) {
          mma_sync(sums, a[row][0], a[row][1], right[0]);
        } else if constexpr (half_sums) {
          mma_sync_half_sums(sums, a[row], right[0], right[1]);
        } else if constexpr (widens) {
          mma_sync_widened<a_type, b_type>(sums, a[row], right[0], right[1]);
        } else {
          mma_sync<a_type, b_type>(sums, a[row], right[0], right[1]);
        }
      }
    }
  }

  int a_start_, b_start_;
  Register sums_[planes][down][2 * across * tile_registers] = {};
};

}  // namespace tessera::tile::detail
