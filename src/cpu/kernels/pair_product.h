// `linear` for bf16 weights where the processor multiplies pairs of them, over two more operations of the vector layer:
//   to_pairs      rounds two vectors to bf16, and puts neighbours in one lane
//   multiply_add  with a Bf16Pair, adds both products of each lane
// Inputs are rounded to bf16, and subnormal numbers count as 0.
#pragma once

#include "cpu/kernels/all.h"

namespace tessera::cpu {
namespace {

// A pair takes the place of a float in `left`, and of an element in a panel.
inline void sum_in_pairs(const Linear& op, const LinearTask& task, ThreadScratch& scratch) {
  const Panels panels(op.weight, {.lanes = lanes, .pairs_inputs = true});
  const int64_t panel_pairs = panels.panel_elements() / 2;
  const Bf16Pair* weights =
      static_cast<const Bf16Pair*>(op.weight.data) + (task.expert_panel + task.first_panel) * panel_pairs;
  for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
    const int depth = std::min(block_depth, op.weight.num_inputs - input);
    for (int row = 0; row < task.rows.count; ++row) {
      float* left = scratch.left + row * left_stride;
      const float* values = row_of(op.in, task.rows.first + row) + input;
      if (op.input_order != nullptr) {
        read_inputs(op, task.rows.first + row, input, depth, left);
        values = left;
      }
      for (int i = 0; i < depth; i += 2 * lanes) {
        store(left + i / 2, to_pairs(load(values + i, depth - i), load(values + i + lanes, depth - i - lanes)));
      }
    }
    multiply<Bf16Pair>({.left = scratch.left,
                        .num_rows = task.rows.count,
                        .depth = ceil_div(depth, 2),
                        .right = weights + input / 2 * panel_width,
                        .num_panels = task.num_panels,
                        .panel_stride = panel_pairs,
                        .sums = scratch.sums,
                        .sums_stride = sums_stride,
                        .earlier = input > 0 ? Earlier::added : Earlier::replaced});
  }
}

inline void linear_in_pairs(const Context& context, const Linear& op) {
  const bool is_bf16 = op.weight.dtype == DType::bf16 && op.weight.quantization.codes == Codes::none;
  linear_with(is_bf16 ? sum_in_pairs : sum_in_floats, context, op);
}

constexpr Kernels pair_kernels = [] {
  Kernels kernels = all_kernels;
  kernels.packing.pairs_inputs = true;
  kernels.linear = linear_in_pairs;
  return kernels;
}();

}  // namespace
}  // namespace tessera::cpu
