// `add_norm`, and the normalisation of one row.
#pragma once

#include "cpu/kernels/quantize.h"

namespace tessera::cpu {
namespace {

// The variance is taken about the mean, in a pass of its own, so that a large mean costs no digits.
inline float inverse_deviation(const float* in, int width, float mean, float epsilon) {
  Floats squares{};
  for (int i = 0; i < width; i += lanes) {
    const Floats centred = first_lanes(width - i) ? load(in + i, width - i) - mean : Floats{};
    squares = multiply_add(centred, centred, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + epsilon);
}

// `out` may be `in`.
inline void normalize(const float* in, const Norm& norm, int width, float* out) {
  float mean = 0;
  if (norm.kind == NormKind::layer) {
    Floats sum{};
    for (int i = 0; i < width; i += lanes) sum += load(in + i, width - i);
    mean = sum_of(sum) / static_cast<float>(width);
  }
  const float factor = inverse_deviation(in, width, mean, norm.epsilon);
  for (int i = 0; i < width; i += lanes) {
    Floats result = (load(in + i, width - i) - mean) * factor * load(norm.gain + i, width - i);
    if (norm.bias != nullptr) result += load(norm.bias + i, width - i);
    store(out + i, result, width - i);
  }
}

inline void add_deltas(const AddNorm& op, int64_t row, int64_t delta_row, float* sum) {
  const int width = op.residual.num_columns;
  const float* residual = row_of(op.residual, row);
  const float* delta = row_of(op.delta, delta_row);
  const float* second = op.second_delta.data != nullptr ? row_of(op.second_delta, row) : nullptr;
  const float* gain = op.delta_norm.gain;
  const float factor = gain != nullptr ? inverse_deviation(delta, width, 0, op.delta_norm.epsilon) : 1;
  for (int i = 0; i < width; i += lanes) {
    const int count = width - i;
    Floats change = load(delta + i, count);
    if (gain != nullptr) change = change * factor * load(gain + i, count);
    if (second != nullptr) change += load(second + i, count);
    store(sum + i, load(residual + i, count) + change, count);
  }
}

inline void add_norm_row(const AddNorm& op, int64_t row) {
  const int width = op.residual.num_columns;
  const int64_t source = op.gather != nullptr ? op.gather[row] : row;
  float* residual = row_of(op.residual, source);
  float* out = row_of(op.out, row);
  float* sum = op.gather != nullptr && op.delta.data != nullptr ? out : residual;
  if (op.delta.data != nullptr) add_deltas(op, source, op.delta_is_gathered ? row : source, sum);
  normalize(sum, op.norm, width, out);
  if (op.carry != 0) {
    for (int i = 0; i < width; i += lanes) store(residual + i, load(out + i, width - i) * op.carry, width - i);
  }
  if (op.quantized.codes.data != nullptr) quantize_row(op.out, op.quantized, row);
}

inline void add_norm(const Context& context, const AddNorm& op) {
  for_each_row(*context.pool, op.out.num_rows, op.out.num_columns, [&](int64_t row) { add_norm_row(op, row); });
}

}  // namespace
}  // namespace tessera::cpu
