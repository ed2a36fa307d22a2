// `linear`: each task takes a block of rows through a run of panels, then applies the bias and the activation.
#pragma once

#include "cpu/kernels/product.h"

namespace tessera::cpu {
namespace {

constexpr int linear_sums_stride = block_columns + 16;

// Turns one row of a task's sums into columns [first, end) of the result.
inline void finish_row(const Linear& op, const float* sums, int first, int end, float* out) {
  for (int column = first; column < end; column += lanes, sums += op.weight.gated ? panel_width : lanes) {
    const int count = end - column;
    Floats result = load(sums);
    if (op.bias != nullptr) result += load(op.bias + column, count);
    result = activate(result, op.activation);
    if (op.weight.gated) {
      Floats second = load(sums + lanes);
      if (op.bias != nullptr) second += load(op.bias + op.weight.num_outputs / 2 + column, count);
      result *= second;
    }
    store(out + column, result, count);
  }
}

template <class T>
void linear_task(const Linear& op, int first_row, int num_rows, int first_panel, int num_panels,
                 ThreadScratch& scratch) {
  const Panels panels(op.weight, lanes);
  const T* weights = static_cast<const T*>(op.weight.data) + first_panel * panels.panel_elements();
  for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
    const int depth = std::min(block_depth, op.weight.num_inputs - input);
    for (int row = 0; row < num_rows; ++row) {
      widen(row_of(op.in, first_row + row) + input, scratch.left + row * left_stride, depth);
    }
    multiply<T>({.left = scratch.left,
                 .num_rows = num_rows,
                 .depth = depth,
                 .right = weights + input * panel_width,
                 .num_panels = num_panels,
                 .panel_stride = panels.panel_elements(),
                 .sums = scratch.sums,
                 .sums_stride = linear_sums_stride,
                 .accumulate = input > 0});
  }
  const int first = first_panel * panels.results_per_panel();
  const int end = std::min(first + num_panels * panels.results_per_panel(), panels.num_results());
  for (int row = 0; row < num_rows; ++row) {
    finish_row(op, scratch.sums + row * linear_sums_stride, first, end, row_of(op.out, first_row + row));
  }
}

inline void linear(const Context& context, const Linear& op) {
  const int num_rows = op.out.num_rows;
  if (num_rows == 0) return;
  const int num_panels = Panels(op.weight, lanes).count();
  const int num_blocks = ceil_div(num_rows, block_rows);
  const int rows_per_task = round_up(ceil_div(num_rows, num_blocks), tile_rows);
  // Several tasks a thread even out their speeds.
  const int wanted_runs = ceil_div(4 * context.pool->num_threads(), num_blocks);
  const int panels_per_task = std::min(round_up(ceil_div(num_panels, wanted_runs), 2), block_columns / panel_width);
  const int64_t num_runs = ceil_div(num_panels, panels_per_task);
  // Neighbouring tasks share their panels, so that weights come from memory once.
  context.pool->run(num_runs * num_blocks, [&](int64_t task, int thread) {
    const auto first_row = static_cast<int>(task % num_blocks * rows_per_task);
    const auto first_panel = static_cast<int>(task / num_blocks * panels_per_task);
    with_element_type(op.weight.dtype, [&]<class T>(T) {
      linear_task<T>(op, first_row, std::min(rows_per_task, num_rows - first_row), first_panel,
                     std::min(panels_per_task, num_panels - first_panel), context.scratch[thread]);
    });
  });
}

}  // namespace
}  // namespace tessera::cpu
