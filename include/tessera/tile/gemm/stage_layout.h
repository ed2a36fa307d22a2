// How one step of an operand lies in shared memory, for the kernels that load it without TMA.
#pragma once

#include "tessera/tile/layout/layouts.h"

namespace tessera::tile::detail {

// [num_rows][step_depth] elements, in lines that run along the depth if `along_depth`, and otherwise across it. Lines
// are padded, or with no padding swizzled. Offsets are in bytes.
template <int num_rows, int step_depth, int element_bits, bool along_depth, int padding_bytes>
struct StageLayout {
  static constexpr int rows = num_rows, depth = step_depth, bits = element_bits;
  static constexpr bool depth_major = along_depth, is_swizzled = padding_bytes == 0;
  static constexpr int num_lines = along_depth ? rows : depth, line_size = along_depth ? depth : rows;
  static constexpr int line_bytes = line_size * bits / 8 + padding_bytes;
  static constexpr int bytes = round_up(num_lines * line_bytes, 128);

  TESSERA_HOST_DEVICE static constexpr int offset(Coord at) {
    const int line = along_depth ? at.row : at.column, byte = (along_depth ? at.column : at.row) * bits / 8;
    if constexpr (is_swizzled) {
      return Swizzled<num_lines, 1>{}({line, byte});
    } else {
      return line * line_bytes + byte;
    }
  }

  // offset(at + by) from offset(at), so that a constant `by` costs one operation at most. Along a swizzled line, `at`
  // and `by` must have no bit in common.
  TESSERA_HOST_DEVICE static constexpr int advance(int start, Coord by) {
    if constexpr (is_swizzled) {
      const int within = offset(by) % 128;
      return (start ^ within) + (offset(by) - within);
    } else {
      return start + offset(by);
    }
  }
};

// What mma.sync reads: 128 bytes of depth, or 64 of complex fp64. ldmatrix delivers the swizzled ones; the others are
// read an element at a time.
template <int rows, int bits, bool along_depth, bool is_complex = false>
using MmaStage = StageLayout<rows, (bits == 64 && is_complex ? 512 : 1024) / bits, bits, along_depth,
                             bits == 64 || (bits == 32 && !along_depth) ? 32 : 0>;

// The SIMT kernel reads four rows at a time.
template <int rows, int bits>
using SimtStage = StageLayout<rows, 8, bits, false, 4 * bits / 8>;

// A fragment is 16 rows by 32 bytes, in four quarters. A's registers go down and then along the depth, and B's the
// other way. This is the corner of one quarter.
template <int bits, bool is_b>
TESSERA_HOST_DEVICE constexpr Coord fragment_quarter(int index) {
  return {(is_b ? index / 2 : index % 2) * 8, (is_b ? index % 2 : index / 2) * 128 / bits};
}

// The element of a fragment whose address this lane gives to ldmatrix, or which it reads first.
template <class Stage, bool is_b>
TESSERA_HOST_DEVICE constexpr Coord fragment_lane(int lane) {
  if (!Stage::is_swizzled) return {lane / 4, lane % 4};
  return fragment_quarter<Stage::bits, is_b>(lane / 8) + (Stage::depth_major ? Coord{lane % 8, 0} : Coord{0, lane % 8});
}

// How a block's threads copy a stage, `unit` elements each at a time: neighbouring threads take neighbouring units,
// along the depth or across it, and each pass takes the next lines.
template <class Stage, int threads, int unit, bool along_depth>
struct StageCopy {
  static constexpr int line_units = (along_depth ? Stage::depth : Stage::rows) / unit;
  static constexpr int pass_lines = threads / line_units;
  static constexpr int num_passes = (along_depth ? Stage::rows : Stage::depth) / pass_lines;
  static_assert(num_passes * threads * unit == Stage::rows * Stage::depth);

  TESSERA_HOST_DEVICE static constexpr Coord at(int thread, int pass) {
    const int line = pass * pass_lines + thread / line_units, within = thread % line_units * unit;
    return along_depth ? Coord{line, within} : Coord{within, line};
  }
};

}  // namespace tessera::tile::detail
