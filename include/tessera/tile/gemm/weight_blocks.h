// How weights are packed for the GEMM. A block is all that one warpgroup needs of 64 rows for one step of the depth,
// byte for byte as it will lie in shared memory, so it arrives in one plain copy. A band is the blocks of 64 rows.
#pragma once

#include "tessera/tile/layout/fragment.h"

namespace tessera::tile::detail {

enum class WeightKind : uint8_t {
  plain,       // 16 bits, times inputs of the same type
  fp8,         // times fp8, with a scale for each row
  int8,        // times int8, likewise
  fp8_groups,  // times fp8, with a scale for each block's row
  w8a16,       // int8 with scales and zero points in groups, times 16 bits
  w4a16,       // int4, likewise
  w4a8,        // int4 with a scale and a zero point for each block's row, times fp8
};

// A block holds its codes and then its group scales, of 4 bytes each.
struct BlockFormat {
  WeightKind kind = WeightKind::plain;
  int32_t scales_per_row = 0;  // of a block: 0, 1, 2 or 4

  TESSERA_HOST_DEVICE constexpr int32_t depth() const { return kind == WeightKind::plain ? 64 : 128; }
  TESSERA_HOST_DEVICE constexpr int32_t code_bits() const {
    return kind == WeightKind::plain ? 16 : kind >= WeightKind::w4a16 ? 4 : 8;
  }
  TESSERA_HOST_DEVICE constexpr int32_t input_bytes() const {
    return kind == WeightKind::plain || kind == WeightKind::w8a16 || kind == WeightKind::w4a16 ? 2 : 1;
  }
  TESSERA_HOST_DEVICE constexpr bool has_row_scales() const {
    return kind == WeightKind::fp8 || kind == WeightKind::int8;
  }
  TESSERA_HOST_DEVICE constexpr bool has_group_scales() const { return kind >= WeightKind::fp8_groups; }

  // Whether the codes pass through registers, to be widened.
  TESSERA_HOST_DEVICE constexpr bool is_widened() const { return kind >= WeightKind::w8a16; }

  TESSERA_HOST_DEVICE constexpr int32_t code_bytes() const { return mma_rows * depth() * code_bits() / 8; }
  TESSERA_HOST_DEVICE constexpr int32_t bytes() const { return code_bytes() + scales_per_row * mma_rows * 4; }

  // Codes go in words of 32 bits, each of which belongs to one row.
  TESSERA_HOST_DEVICE constexpr int32_t codes_per_word() const { return 32 / code_bits(); }
  TESSERA_HOST_DEVICE constexpr int32_t words_per_row() const { return depth() / codes_per_word(); }

  // Widened codes lie so that a thread reads 16 bytes at a time: two words of each of its two rows. The rest are a
  // swizzled tile.
  TESSERA_HOST_DEVICE constexpr int32_t word_offset_bytes(int32_t row, int32_t word) const {
    if (!is_widened()) return 4 * Swizzled<mma_rows, 4>{}({row, word});
    const int32_t thread = row / 16 * warp_threads + row % 8 * 4 + word % 4, of_thread = word / 4;
    return 16 * (of_thread / 2 * warpgroup_threads + thread) + 4 * (of_thread % 2 * 2 + row / 8 % 2);
  }

  // The column of the code at `place` in a word, counting from its lowest bits. In a widened word, the codes of one
  // register lie as far apart as its elements, so that one shift and one mask take them out.
  TESSERA_HOST_DEVICE constexpr int32_t column(int32_t word, int32_t place) const {
    if (!is_widened()) return word * codes_per_word() + place;
    const int32_t per_register = 4 / input_bytes(), registers = codes_per_word() / per_register;
    return ((word / 4 * registers + place % registers) * 4 + word % 4) * per_register + place / registers;
  }

  // A thread reads the scales of its two rows together.
  TESSERA_HOST_DEVICE constexpr int32_t scale_offset_bytes(int32_t row, int32_t index) const {
    return code_bytes() + 4 * (index * mma_rows + row / 16 * 16 + row % 8 * 2 + row / 8 % 2);
  }
};

// What a weight's blocks are, and where. Each expert has whole bands. Any row scales follow the last block.
struct BlockedWeight {
  BlockFormat format;
  int32_t num_bands = 0;  // of each expert
  int32_t num_steps = 0;
  int32_t num_experts = 1;

  TESSERA_HOST_DEVICE constexpr int64_t block_offset_bytes(int32_t band, int32_t step) const {
    return (int64_t{band} * num_steps + step) * format.bytes();
  }
  TESSERA_HOST_DEVICE constexpr int64_t row_scales_offset_bytes() const {
    return block_offset_bytes(num_bands * num_experts, 0);
  }
  constexpr int64_t bytes() const {
    return row_scales_offset_bytes() + (format.has_row_scales() ? int64_t{num_bands} * num_experts * mma_rows * 4 : 0);
  }
};

}  // namespace tessera::tile::detail
