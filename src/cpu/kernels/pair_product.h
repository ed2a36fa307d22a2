// `linear` for bf16 weights where the processor multiplies pairs of them, over two more operations of the vector layer:
//   to_pairs      rounds two vectors to bf16, and puts neighbours in one lane
//   multiply_add  with a Bf16Pair, adds both products of each lane
// Inputs are rounded to bf16, and subnormal numbers count as 0.
#pragma once

#include "cpu/kernels/all.h"

namespace tessera::cpu {
namespace {

inline bool is_plain_bf16(const Weight& weight) {
  return weight.dtype == DType::bf16 && weight.quantization.codes == Codes::none;
}

// Zeros fill up the last vector.
inline void round_to_pairs(const Linear& op, int row, int first, void* piece) {
  const int depth = std::min(block_depth, op.weight.num_inputs - first);
  const float* values = row_of(op.in, row) + first;
  float ordered[block_depth];
  if (op.input_order != nullptr) {
    read_inputs(op, row, first, depth, ordered);
    values = ordered;
  }
  for (int i = 0; i < depth; i += 2 * lanes) {
    store(static_cast<float*>(piece) + i / 2,
          to_pairs(load(values + i, depth - i), load(values + i + lanes, depth - i - lanes)));
  }
}

// A pair takes the place of a float in `left`, and of an element in a panel.
inline void sum_in_pairs(const Linear& op, const LinearTask& task, ThreadScratch& scratch) {
  const Panels panels(op.weight, {.lanes = lanes, .pairs_inputs = true});
  const int64_t panel_pairs = panels.panel_elements() / 2;
  const Bf16Pair* weights =
      static_cast<const Bf16Pair*>(op.weight.data) + (task.expert_panel + task.first_panel) * panel_pairs;
  for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
    for (int row = 0; row < task.rows.count; ++row) {
      round_to_pairs(op, task.rows.first + row, input, scratch.left + row * left_stride);
    }
    multiply<Bf16Pair>({.left = scratch.left,
                        .num_rows = task.rows.count,
                        .depth = ceil_div(std::min(block_depth, op.weight.num_inputs - input), 2),
                        .right = weights + input / 2 * panel_width,
                        .num_panels = task.num_panels,
                        .panel_stride = panel_pairs,
                        .sums = scratch.sums,
                        .sums_stride = sums_stride,
                        .earlier = input > 0 ? Earlier::added : Earlier::replaced});
  }
}

inline void linear_in_pairs(const Context& context, const Linear& op) {
  is_plain_bf16(op.weight) ? linear_with({sum_in_pairs}, context, op) : linear(context, op);
}

constexpr Kernels pair_kernels = [] {
  Kernels kernels = all_kernels;
  kernels.packing.pairs_inputs = true;
  kernels.linear = linear_in_pairs;
  return kernels;
}();

}  // namespace
}  // namespace tessera::cpu
