// `linear`: each task takes a block of one expert's rows through a run of panels, then applies the activation.
#pragma once

#include "cpu/kernels/code_product.h"
#include "cpu/kernels/quantize.h"

namespace tessera::cpu {
namespace {

struct RowRange {
  int first = 0;
  int count = 0;
};

struct LinearTask {
  RowRange rows;
  int64_t expert_panel = 0;  // the expert's first
  int first_panel = 0;       // of the expert's
  int num_panels = 0;
  const std::byte* rounded = nullptr;  // the first row's first piece, if the method rounds its inputs
  int64_t depth_bytes = 0;             // from there to its next
  bool reads_one_stream = false;

  template <class Piece>
  const Piece* pieces(int input) const {
    return reinterpret_cast<const Piece*>(rounded + input / block_depth * depth_bytes);
  }
};

// A way to multiply. All tasks share what `round` makes of each piece of each row.
struct Method {
  void (*sum)(const Linear& op, const LinearTask& task, ThreadScratch& scratch) = nullptr;
  void (*round)(const Linear& op, int row, int first, void* piece) = nullptr;
  int piece_bytes = 0;
  int max_rows = block_rows;  // of a task
  int row_multiple = tile_rows;
};

// What a row of the inputs is multiplied by, beside the weight.
inline float input_scale(const Linear& op, int row) {
  if (op.weight.quantization.input == InputCodes::none) return 1;
  return op.quantized_in.fixed_scale != 0 ? op.quantized_in.fixed_scale : op.quantized_in.scales[row];
}

template <class T>
inline void read_columns(const void* row, const int32_t* order, int first, int count, float* to) {
  const T* from = static_cast<const T*>(row);
  if (order == nullptr) return widen(from + first, to, count);
  T gathered[block_depth];
  for (int i = 0; i < count; ++i) gathered[i] = from[order[first + i]];
  widen(gathered, to, count);
}

// Up to block_depth of a row's inputs in the weight's order, without input_scale().
inline void read_inputs(const Linear& op, int row, int first, int count, float* to) {
  const InputCodes input = op.weight.quantization.input;
  if (input == InputCodes::none) return read_columns<float>(op.in.row(row), op.input_order, first, count, to);
  if (input == InputCodes::fp8)
    return read_columns<Fp8>(op.quantized_in.codes.row(row), op.input_order, first, count, to);
  read_columns<int8_t>(op.quantized_in.codes.row(row), op.input_order, first, count, to);
}

// Turns one row of a task's sums into columns [first, end) of the result.
inline void finish_row(const Linear& op, int row, const float* sums, int first, int end) {
  const float scale = input_scale(op, row);
  const float* addend = op.addend.data != nullptr ? row_of(op.addend, row) : nullptr;
  float* out = row_of(op.out, row);
  const int num_vectors = op.weight.gated ? 2 : 1;
  for (int column = first; column < end; column += lanes) {
    const int count = end - column;
    Floats result{};
    for (int i = 0, output = column; i < num_vectors; ++i, output += op.weight.num_outputs / 2, sums += lanes) {
      Floats x = load(sums) * scale;
      if (op.bias != nullptr) x += load(op.bias + output, count);
      if (addend != nullptr) x += load(addend + output, count);
      result = i > 0 ? result * x : op.soft_cap != 0 ? soft_capped(x, op.soft_cap) : activate(x, op.activation);
    }
    store(out + column, result, count);
  }
}

template <class T>
void multiply_plain(const Linear& op, const LinearTask& task, int input, int depth, ThreadScratch& scratch) {
  const int64_t panel_elements = Panels(op.weight, {.lanes = lanes}).panel_elements();
  const T* weights = static_cast<const T*>(op.weight.data) + (task.expert_panel + task.first_panel) * panel_elements;
  multiply<T>({.left = scratch.left,
               .num_rows = task.rows.count,
               .depth = depth,
               .right = weights + input * panel_width,
               .num_panels = task.num_panels,
               .panel_stride = panel_elements,
               .sums = scratch.sums,
               .sums_stride = sums_stride,
               .earlier = input > 0 ? Earlier::added : Earlier::replaced});
}

inline void multiply_dequantized(const Linear& op, const LinearTask& task, int input, int depth,
                                 ThreadScratch& scratch) {
  const CodePanels panels(op.weight, {.lanes = lanes});
  for (int i = 0; i < task.num_panels; ++i) {
    dequantize(panels, op.weight.quantization, panels.panel(task.expert_panel + task.first_panel + i),
               input / block_inputs, ceil_div(depth, block_inputs), scratch.right);
    multiply<float>({.left = scratch.left,
                     .num_rows = task.rows.count,
                     .depth = depth,
                     .right = scratch.right,
                     .num_panels = 1,
                     .sums = scratch.sums + i * panel_width,
                     .sums_stride = sums_stride,
                     .earlier = input > 0 ? Earlier::added : Earlier::replaced});
  }
}

inline void sum_in_floats(const Linear& op, const LinearTask& task, ThreadScratch& scratch) {
  for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
    const int depth = std::min(block_depth, op.weight.num_inputs - input);
    for (int row = 0; row < task.rows.count; ++row) {
      read_inputs(op, task.rows.first + row, input, depth, scratch.left + row * left_stride);
    }
    if (op.weight.quantization.codes != Codes::none) {
      multiply_dequantized(op, task, input, depth, scratch);
    } else if (op.weight.dtype == DType::bf16) {
      multiply_plain<PairedBf16>(op, task, input, depth, scratch);
    } else if (op.weight.dtype == DType::fp16) {
      multiply_plain<Fp16>(op, task, input, depth, scratch);
    } else {
      multiply_plain<float>(op, task, input, depth, scratch);
    }
  }
}

// Weight-only modes round their inputs to 8 bits, unless the model is in fp32.
inline bool takes_integers(const Weight& weight) {
  const Quantization& how = weight.quantization;
  if (how.input != InputCodes::none) return how.input == InputCodes::int8;
  return (how.codes == Codes::int8 || how.codes == Codes::int4) && weight.dtype != DType::fp32;
}

// Inputs that come as codes keep them.
inline void round_to_codes(const Linear& op, int row, int first, void* piece) {
  CodedInputs& to = *static_cast<CodedInputs*>(piece);
  const CodePanels panels(op.weight, {.lanes = lanes});
  const bool are_codes = op.weight.quantization.input == InputCodes::int8;
  const int depth = std::min(block_depth, op.weight.num_inputs - first);
  const int num_blocks = ceil_div(depth, block_inputs);
  alignas(64) float values[block_depth];
  read_inputs(op, row, first, depth, values);
  std::fill(values + depth, values + num_blocks * block_inputs, 0.f);
  int group_end = panels.group_end(first / block_inputs) - first / block_inputs;
  for (int block = 0; block < num_blocks; group_end += panels.blocks_per_group()) {
    float& negated_sum = to.negated_sums[block];
    Floats sum{};
    for (; block < std::min(group_end, num_blocks); ++block) {
      const float* from = values + block * block_inputs;
      const float scale = are_codes ? 1 : symmetric_scale(largest_magnitude(from, block_inputs), false);
      const float inverse = 1 / scale;
      to.scales[block] = scale;
      for (int i = 0; i < block_inputs; i += lanes) {
        const Ints codes = nearest_integers(load(from + i) * inverse);
        store_bytes(to.codes + block * block_inputs + i, codes);
        sum = multiply_add(to_floats(codes), splat(scale), sum);
      }
    }
    negated_sum = -sum_of(sum);
  }
}

inline void clear_sums(const LinearTask& task, int num_rows, ThreadScratch& scratch) {
  for (int row = 0; row < num_rows; ++row) {
    std::fill_n(scratch.sums + row * sums_stride, task.num_panels * panel_width, 0.f);
  }
}

// Of the task's rows from `input` on, and one of its panels.
inline CodeProduct code_product(const Linear& op, const LinearTask& task, const CodePanels& panels, int panel,
                                int input, ThreadScratch& scratch) {
  return {.left = task.pieces<CodedInputs>(input),
          .num_rows = task.rows.count,
          .first_block = input / block_inputs,
          .num_blocks = std::min(depth_blocks, ceil_div(op.weight.num_inputs - input, block_inputs)),
          .panels = panels,
          .how = op.weight.quantization,
          .panel = panels.panel(task.expert_panel + task.first_panel + panel),
          .sums = scratch.sums + panel * panel_width};
}

inline void sum_in_integers(const Linear& op, const LinearTask& task, ThreadScratch& scratch) {
  const CodePanels panels(op.weight, {.lanes = lanes});
  clear_sums(task, task.rows.count, scratch);
  const auto multiply_panel = [&](int panel, int spacing) {
    for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
      CodeProduct product = code_product(op, task, panels, panel, input, scratch);
      product.spacing = spacing;
      product.how.codes == Codes::int4 ? multiply_codes<4>(product) : multiply_codes<8>(product);
    }
  };
  // One row reads several runs of panels side by side, so that what is fetched past a panel's end is needed next.
  const int spacing = task.rows.count == 1 && !task.reads_one_stream ? task.num_panels / lone_row_panels : 0;
  for (int panel = 0; panel < spacing; ++panel) multiply_panel(panel, spacing);
  for (int panel = spacing * lone_row_panels; panel < task.num_panels; ++panel) multiply_panel(panel, 0);
}

constexpr Method in_floats{sum_in_floats};
constexpr Method in_integers{sum_in_integers, round_to_codes, sizeof(CodedInputs)};

inline RowRange rows_of_expert(const Linear& op, int expert, RowRange within) {
  if (op.expert_offsets == nullptr) return within;
  const int first = std::max(op.expert_offsets[expert], within.first);
  return {first, std::max(std::min(op.expert_offsets[expert + 1], within.first + within.count) - first, 0)};
}

inline void linear_rows(const Method& method, const Context& context, const Linear& op, RowRange rows) {
  const Panels panels(op.weight, {.lanes = lanes});
  int num_blocks = 0;
  for (int expert = 0; expert < op.weight.num_experts; ++expert) {
    num_blocks += ceil_div(rows_of_expert(op, expert, rows).count, method.max_rows);
  }
  // Several tasks a thread even out their speeds.
  const int num_threads = context.pool->num_threads();
  const int wanted_runs = ceil_div(4 * num_threads, num_blocks);
  const bool are_lone = rows.count == num_blocks && num_blocks * panels.count() >= lone_row_panels * num_threads;
  const int run = std::min(round_up(ceil_div(panels.count(), wanted_runs), are_lone ? lone_row_panels : 2),
                           block_columns / panel_width);
  // Neighbouring tasks share their panels, so that weights come from memory once.
  context.pool->run(int64_t{num_blocks} * ceil_div(panels.count(), run), [&](int64_t index, int thread) {
    LinearTask task{.first_panel = static_cast<int>(index / num_blocks * run),
                    .reads_one_stream = context.reads_one_stream};
    task.num_panels = std::min(run, panels.count() - task.first_panel);
    auto block = static_cast<int>(index % num_blocks);
    for (int expert = 0; block >= 0; ++expert) {
      const RowRange own = rows_of_expert(op, expert, rows);
      const int count = ceil_div(own.count, method.max_rows);
      if (block < count) {
        const int height = round_up(ceil_div(own.count, count), method.row_multiple);
        task.rows = {own.first + block * height, std::min(height, own.count - block * height)};
        task.expert_panel = int64_t{expert} * panels.count();
      }
      block -= count;
    }
    ThreadScratch& scratch = context.scratch[thread];
    task.rounded = context.rounded + int64_t{task.rows.first - rows.first} * method.piece_bytes;
    task.depth_bytes = int64_t{rows.count} * method.piece_bytes;
    method.sum(op, task, scratch);
    const int first = task.first_panel * panels.results_per_panel();
    const int end = std::min(first + task.num_panels * panels.results_per_panel(), panels.num_results());
    for (int row = 0; row < task.rows.count; ++row) {
      finish_row(op, task.rows.first + row, scratch.sums + row * sums_stride, first, end);
    }
  });
}

inline void linear_with(const Method& method, const Context& context, const Linear& op) {
  const int num_rows = op.expert_offsets != nullptr ? op.expert_offsets[op.weight.num_experts] : op.out.num_rows;
  const int num_depths = ceil_div(op.weight.num_inputs, block_depth);
  const int max_rows = method.round != nullptr ? max_rounded_pieces / num_depths : num_rows;
  for (int first = 0; first < num_rows; first += max_rows) {
    const RowRange rows{first, std::min(max_rows, num_rows - first)};
    if (method.round != nullptr) {
      for_each_row(*context.pool, num_depths * rows.count, block_depth / 2, [&](int64_t index) {
        method.round(op, first + static_cast<int>(index % rows.count),
                     static_cast<int>(index / rows.count) * block_depth, context.rounded + index * method.piece_bytes);
      });
    }
    linear_rows(method, context, op, rows);
  }
  quantize(context, op.out.first_rows(num_rows), op.quantized);
}

inline void linear(const Context& context, const Linear& op) {
  linear_with(takes_integers(op.weight) ? in_integers : in_floats, context, op);
}

}  // namespace
}  // namespace tessera::cpu
