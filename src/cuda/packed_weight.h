// Where each element of a Weight lies in GPU memory.
#pragma once

#include "cuda/gemm_instances.h"
#include "ops/operations.h"

namespace tessera::cuda {

// A group that spans several blocks has its scale in each.
constexpr BlockFormat block_format(const Quantization& how) {
  if (how.codes == Codes::none) return {};
  if (how.codes == Codes::fp8)
    return how.group_size == 0 ? BlockFormat{WeightKind::fp8} : BlockFormat{WeightKind::fp8_groups, 1};
  if (how.input == InputCodes::int8) return {WeightKind::int8};
  if (how.input == InputCodes::fp8) return {WeightKind::w4a8, 1};
  return {how.codes == Codes::int8 ? WeightKind::w8a16 : WeightKind::w4a16, how.group_size % 128 == 0  ? 1
                                                                            : how.group_size % 64 == 0 ? 2
                                                                                                       : 4};
}

// The inputs of one block. In fp32, a plain block has one element in each word.
constexpr int32_t block_depth(const Weight& weight) {
  return block_format(weight.quantization).depth() / (weight.dtype == DType::fp32 ? 2 : 1);
}

constexpr BlockedWeight blocks_of(const Weight& weight) {
  const BlockFormat format = block_format(weight.quantization);
  const int32_t num_rows = weight.gated ? 2 * round_up(weight.num_outputs / 2, 8) : weight.num_outputs;
  return {format, ceil_div(num_rows, 64), ceil_div(weight.num_inputs, block_depth(weight)), weight.num_experts};
}

// Rows of all experts are numbered together, before packing and after.
constexpr int32_t packed_row(const Weight& weight, int32_t row) {
  const int32_t expert = row / weight.num_outputs, half = weight.num_outputs / 2;
  row %= weight.num_outputs;
  return expert * blocks_of(weight).num_bands * 64 +
         (weight.gated ? tile::detail::gated_column(row % half, row >= half) : row);
}

// In elements, of an embedding table. Each aligned run of 16 bytes stays together.
constexpr int64_t table_offset(const Weight& table, int32_t row, int32_t column) {
  const int32_t per_word = table.dtype == DType::fp32 ? 1 : 2, word = column / per_word;
  const BlockedWeight blocks{.num_steps = ceil_div(table.num_inputs, 32 * per_word)};
  const int64_t bytes =
      blocks.block_offset_bytes(row / 64, word / 32) + blocks.format.word_offset_bytes(row % 64, word % 32);
  return bytes / 4 * per_word + column % per_word;
}

}  // namespace tessera::cuda
