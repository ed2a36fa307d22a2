// Brings an operand into shared memory, a step of the depth at a time, with zeros past its edges.
#pragma once

#include "tessera/tile/arch/async_copy.cuh"
#include "tessera/tile/epilogue/packet.cuh"
#include "tessera/tile/gemm/plan.h"
#include "tessera/tile/gemm/problem.h"
#include "tessera/tile/gemm/stage_layout.h"

namespace tessera::tile::detail {

// Turing has no cp.async, so there the bytes pass through registers.
template <int bytes>
__device__ inline void copy_or_clear(void* to, const void* from, bool is_inside) {
  if constexpr (compiled_arch >= 800) {
    copy_async<bytes>(to, from, is_inside ? bytes : 0);
  } else {
    using Words = Packet<uint32_t, bytes / 4>;
    (is_inside ? Words::load(from) : Words{}).store(to);
  }
}

// What a core wants of one operand. Complex values lie as two planes, each arranged as `Stage`. `along_depth` is the
// direction in which the operand's elements are expected to be neighbours in global memory.
template <class Held, class Layout, bool along_depth>
struct StagedOperand {
  using Value = Held;
  using Stage = Layout;
  static constexpr bool is_along_depth = along_depth;
  static constexpr int planes = is_complex<Held> ? 2 : 1;
  static constexpr int bytes = planes * Layout::bytes;
};

// There are two ways. Strided operands are copied asynchronously: 16 bytes at a time if the core wants that and they
// are aligned, or, if it does not, in elements of four bytes or more. Everything else is gathered through registers,
// and converted on the way.
template <class Operand, int threads, bool wants_vectors, class Ref>
class StageLoader {
  using Stage = typename Operand::Stage;
  using Value = typename Operand::Value;
  using Part = PartOf<Value>;
  using Source = RefTraits<Ref>;
  static constexpr bool along_depth = Operand::is_along_depth;
  static constexpr bool is_paired = is_complex<Value> && !is_planar<typename Source::Element>;
  static constexpr bool is_verbatim = Source::is_strided && std::is_same_v<typename Source::Value, Value>;
  static constexpr bool by_vectors = is_verbatim && wants_vectors && !is_paired;
  static constexpr bool by_elements = is_verbatim && !by_vectors && Stage::bits >= 32;
  static constexpr int unit = by_vectors ? 128 / Stage::bits : 1;

 public:
  // The rows from `first_row` to `end_row`, and the depth in `range`.
  __device__ StageLoader(const Ref& ref, int32_t first_row, int32_t end_row, Range range)
      : ref_(ref), origin_{first_row, range.begin}, end_{end_row, range.end} {
    if constexpr (by_vectors || by_elements) {
      const Coord own = Copy<>::at(threadIdx.x, 0);
      own_offset_ = Stage::offset(own);
      rows_left_ = end_row - first_row - own.row, depth_left_ = range.end - range.begin - own.column;
      next_ = plane(0) + bytes_of(ref.layout(origin_ + own));
      pass_bytes_ = bytes_of(ref.layout(Copy<>::at(0, 1)));
      turn_bytes_ = bytes_of(ref.layout({0, Stage::depth})) - (Copy<>::num_passes - 1) * pass_bytes_;
    }
    if constexpr (by_vectors) {
      const Strided strides = ref.layout;
      is_aligned_ = (along_depth ? strides.column_stride : strides.row_stride) == 1 &&
                    (plane(0) | plane(1)) % 16 == 0 &&
                    (along_depth ? strides.row_stride : strides.column_stride) % unit == 0 &&
                    (along_depth ? range.end : end_row) % unit == 0;
    }
  }

  static constexpr bool may_copy = by_vectors || by_elements;
  __device__ bool can_copy() const { return by_elements || is_aligned_; }

  // Starts one part of the next step. The parts are called for in order.
  __device__ void copy(unsigned char* stage, int part, int num_parts) {
    if (part == 0) {
      lines_ = along_depth ? (depth_left_ > 0 ? rows_left_ : 0) : (rows_left_ > 0 ? depth_left_ : 0);
      depth_left_ -= Stage::depth;
    }
#pragma unroll
    for (int pass = 0; pass < Copy<>::num_passes; ++pass) {
      if (pass * num_parts / Copy<>::num_passes != part) continue;
#pragma unroll
      for (int i = 0; i < Operand::planes; ++i) {
        copy_or_clear<unit * Stage::bits / 8>(
            stage + i * Stage::bytes + Stage::advance(own_offset_, Copy<>::at(0, pass)),
            reinterpret_cast<const char*>(next_ + i * (plane(1) - plane(0))), pass * Copy<>::pass_lines < lines_);
      }
      // One running address: the compiler would rather multiply each anew.
      next_ = unforeseen(next_ + (along_depth && pass == Copy<>::num_passes - 1 ? turn_bytes_ : pass_bytes_));
    }
  }

  // The whole of the next step, in whichever way it can come.
  __device__ void load(unsigned char* stage) {
    if constexpr (may_copy) {
      if (can_copy()) return copy(stage, 0, 1);
    }
    if constexpr (!by_elements) {
      gather(stage);
      origin_.column += Stage::depth;
    }
  }

 private:
  template <int size = unit>
  using Copy = StageCopy<Stage, threads, size, along_depth>;

  __device__ static int64_t bytes_of(int64_t elements) {
    if constexpr (Stage::bits < 8) return elements * Stage::bits >> 3;
    return elements * int64_t{is_paired ? sizeof(Value) : sizeof(Part)};
  }

  __device__ int64_t plane(int index) const {
    if constexpr (is_planar<typename Source::Element>) {
      return reinterpret_cast<int64_t>(index == 0 ? ref_.data.real : ref_.data.imag);
    } else {
      return reinterpret_cast<int64_t>(ref_.data) + (is_paired ? index * sizeof(Part) : 0);
    }
  }

  // Each thread fills a short run of a line. Neighbouring threads read neighbours, where the strides tell who those
  // are.
  __device__ void gather(unsigned char* stage) const {
    constexpr int run = Stage::bits > 16 ? 128 / Stage::bits : 8, line_runs = Stage::line_size / run;
    bool along_lines = true;
    if constexpr (Source::is_strided) along_lines = runs_along_rows(ref_.layout) == Stage::depth_major;
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < Stage::num_lines * line_runs; index += threads) {
      const int line = along_lines ? index / line_runs : index % Stage::num_lines;
      const int first = (along_lines ? index % line_runs : index / Stage::num_lines) * run;
      const Coord own = Stage::depth_major ? Coord{line, first} : Coord{first, line}, at = origin_ + own;
      const Coord left = end_ - at, step = Stage::depth_major ? Coord{0, 1} : Coord{1, 0};
      const int count = left[!Stage::depth_major] > 0 ? left[Stage::depth_major] : 0;
      Value values[run];
#pragma unroll
      for (int i = 0; i < run; ++i) {
        int64_t offset = 0;
        if constexpr (Source::is_strided) {
          offset = ref_.layout(at) + i * ref_.layout(step);
        } else if (i < count) {
          offset = ref_.layout(at + Coord{i * step.row, i * step.column});
        }
        values[i] = i < count ? convert<Value, typename Source::Value>(element_at(ref_.data, offset)) : Value{};
      }
      put(stage + Stage::offset(own), values);
    }
  }

  template <int run>
  __device__ static void put(unsigned char* to, const Value (&values)[run]) {
    if constexpr (Stage::bits < 8) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < run; ++i) word |= uint32_t{values[i].bits} << i * Stage::bits;
      *reinterpret_cast<std::conditional_t<Stage::bits == 1, uint8_t, uint32_t>*>(to) = word;
    } else {
#pragma unroll
      for (int which = 0; which < Operand::planes; ++which) {
        Packet<Part, run> packet;
#pragma unroll
        for (int i = 0; i < run; ++i) packet[i] = part_of(values[i], which);
        packet.store(to + which * Stage::bytes);
      }
    }
  }

  Ref ref_;
  Coord origin_, end_;  // of what is left
  bool is_aligned_ = false;
  // This thread's copies: the address of the next, how far the one after lies in this step or in the next, and how
  // many lines from its first lie inside the operand.
  int64_t next_ = 0, pass_bytes_ = 0, turn_bytes_ = 0;
  int own_offset_ = 0, rows_left_ = 0, depth_left_ = 0, lines_ = 0;
};

}  // namespace tessera::tile::detail
