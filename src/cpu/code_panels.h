// How the CPU stores a quantized weight: in the panels of weights.h, each of which is a run of groups. A group holds
//   fp32 scales         [two vectors][lanes]
//   int16 zero points   [lanes][two vectors], if the weight has them and is not int4
//   blocks of 32 inputs [steps][two vectors][lanes][4 bytes]
// so that a lane holds what one integer dot product takes. A step is four inputs, or in int4 eight, the later four in
// the high nibbles. Codes are unsigned, as the instructions want them: int8's and their zero points are 128 higher.
// An int4 zero point takes the place of its scale's last four bits, which makes a weight in groups of 128 smaller by
// 3%. A scale that was stored in 16 bits loses nothing, and any other less than a millionth.
#pragma once

#include <cstdint>

#include "cpu/weights.h"

namespace tessera::cpu {

inline constexpr int block_inputs = 32;

class CodePanels {
 public:
  CodePanels(const Weight& weight, const Packing& packing);

  int64_t bytes() const { return Panels(weight_, packing_).total() * panel_bytes_; }
  std::byte* panel(int64_t index) const { return static_cast<std::byte*>(weight_.data) + index * panel_bytes_; }

  // Offsets in a panel, of a block and of its group's scales.
  int block_offset(unsigned block) const {
    return (block / blocks_per_group_ + 1) * head_bytes_ + block * block_bytes_;
  }
  int group_offset(unsigned block) const {
    return block / blocks_per_group_ * (head_bytes_ + blocks_per_group_ * block_bytes_);
  }

  // The end of the group that a block is in.
  int group_end(unsigned block) const { return (block / blocks_per_group_ + 1) * blocks_per_group_; }

  int64_t panel_bytes() const { return panel_bytes_; }
  int head_bytes() const { return head_bytes_; }
  int blocks_per_group() const { return blocks_per_group_; }

  void pack_codes(ThreadPool& pool, int32_t first_row, const HostCodes& rows) const;
  void pack_rows(ThreadPool& pool, int32_t first_row, const HostRows& rows) const;
  void randomize(ThreadPool& pool, uint64_t seed, float deviation) const;
  // out[0, num_inputs) += scale * the row. Only for int8 codes with no zero points.
  void add_row(int32_t row, float scale, float* out) const;

 private:
  void write(int32_t row, const uint8_t* codes, const float* scales, const int8_t* zero_points) const;
  template <class Fill>
  void round_rows(ThreadPool& pool, int32_t first_row, int32_t num_rows, const Fill& fill) const;

  Weight weight_;
  Packing packing_;
  unsigned blocks_per_group_;
  unsigned block_bytes_;
  unsigned head_bytes_;
  int64_t panel_bytes_;
};

// Throws an Error unless the combination is one of those in ops/quantization.h.
void check_supported(const Quantization& how);

}  // namespace tessera::cpu
