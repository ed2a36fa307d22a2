// Turns a Linear into a call of either path's GEMM, and whatever passes must come before and after it.
#include "cuda/kernels.h"
#include "cuda/linear.cuh"
#include "cuda/packed_weight.h"
#include "cuda/quantize.h"
#include "cuda/sm80/gemm.cuh"

namespace tessera::cuda {
namespace {

GemmOutput output_of(const Linear& op) {
  const Matrix& out = op.out;
  GemmOutput output{.data = out.data,
                    .type = out.dtype == DType::fp32   ? OutputType::fp32
                            : out.dtype == DType::bf16 ? OutputType::bf16
                                                       : OutputType::fp16,
                    .num_rows = out.num_rows,
                    .num_columns = op.weight.num_outputs / (op.weight.gated ? 2 : 1),
                    .stride = out.stride,
                    .gated = op.weight.gated};
  const QuantizedRows& quantized = op.quantized;
  if (quantized.codes.data != nullptr && quantized.fixed_scale != 0) {
    output.codes = {static_cast<uint8_t*>(quantized.codes.data), quantized.codes.stride, 1 / quantized.fixed_scale,
                    quantized.codes.dtype == DType::fp8};
    if (!quantized.keep_plain && out.dtype != DType::fp32) output.data = nullptr;
  }
  return output;
}

Epilogue epilogue_of(const Linear& op) {
  const AddMatrix addend{static_cast<const uint16_t*>(op.addend.data), op.addend.stride, op.weight.num_outputs,
                         op.addend.dtype == DType::bf16};
  const bool erf = op.activation == Activation::gelu_erf;
  return {.needs_rare = addend.matrix != nullptr || erf || op.soft_cap != 0,
          .common = op.activation == Activation::silu        ? SigmoidUnit::silu()
                    : op.activation == Activation::gelu_tanh ? SigmoidUnit::gelu_tanh()
                                                             : SigmoidUnit{},
          .rare = {addend, {erf}, {op.soft_cap}}};
}

// Of the inputs that the weight takes. They are first put in its order, if it has one.
template <Path path>
GemmProblem problem_of(PathQueue<path>& queue, const Linear& op, void* reordered) {
  const bool takes_codes = op.weight.quantization.input != InputCodes::none;
  Matrix in = takes_codes ? op.quantized_in.codes : op.in;
  if (op.input_order != nullptr) {
    const Matrix ordered{reordered, in.dtype, op.out.num_rows, op.weight.num_inputs,
                         round_up(op.weight.num_inputs, 128)};
    reorder_columns(queue, in, op.input_order, ordered);
    in = ordered;
  }
  const QuantizedRows scaled = takes_codes ? op.quantized_in : QuantizedRows{.fixed_scale = 1};
  return {
      .in = in.data,
      .in_stride = in.stride,
      .weight = op.weight.data,
      .blocks = blocks_of(op.weight),
      .depth = op.weight.num_inputs,
      .expert_offsets = op.weight.num_experts > 1 ? op.expert_offsets : nullptr,
      .terms = {op.bias, op.weight.num_outputs, scaled.fixed_scale == 0 ? scaled.scales : nullptr, scaled.fixed_scale},
      .out = output_of(op)};
}

}  // namespace

Chip describe_chip(int device_index, Path path) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device_index), "starting");
    return value;
  };
  Chip chip;
  const double transfers_per_us = 2e-3 * attribute(cudaDevAttrMemoryClockRate);
  chip.bytes_per_us = transfers_per_us * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  chip.cycles_per_us = 1e-3 * attribute(cudaDevAttrClockRate);
  chip.max_clusters[1] = attribute(cudaDevAttrMultiProcessorCount);
  for (int size = 2; path == Path::sm90 && size <= max_gemm_splits; ++size)
    check(count_gemm_clusters(size, chip.max_clusters[size]), "starting");
  return chip;
}

void linear(Queue& queue, const Linear& op, const GemmPlan& plan, void* reordered) {
  const Chip& chip = queue.chip();
  const GemmCall call{.instance = plan.instance,
                      .problem = problem_of(queue, op, reordered),
                      .epilogue = epilogue_of(op),
                      .how = {.num_splits = plan.num_splits,
                              .num_sms = queue.num_sms(),
                              .stream = queue.stream(),
                              .overlap = queue.next_overlaps(),
                              .early_bytes_per_cycle = static_cast<float>(chip.bytes_per_us / chip.cycles_per_us)}};
  const BlockFormat format = call.problem.blocks.format;
  const bool is_bf16 = op.weight.dtype == DType::bf16;
  check(format.input_bytes() == 1          ? run_8_bit_gemm(call)
        : format.kind == WeightKind::plain ? run_16_bit_gemm(call, is_bf16)
                                           : run_widening_gemm(call, is_bf16),
        "multiplying matrices");
  if (op.quantized.fixed_scale == 0) quantize_rows(queue, op.out, op.quantized);
}

void linear(Sm80Queue& queue, const Linear& given, const SplitMemory& splits, void* reordered) {
  Linear op = given;
  op.weight = sm80_weight(op.weight);
  // The epilogue's addend has 16 bits, and so have the values that it makes codes from.
  const bool is_fp32 = op.weight.dtype == DType::fp32;
  if (is_fp32) op.addend = {}, op.quantized = {};
  multiply(queue, {.problem = problem_of(queue, op, reordered),
                   .dtype = op.weight.dtype,
                   .float_addend = is_fp32 ? given.addend : Matrix{},
                   .epilogue = epilogue_of(op),
                   .splits = splits});
  if (op.quantized.fixed_scale == 0) quantize_rows(queue, op.out, given.quantized);
}

}  // namespace tessera::cuda
