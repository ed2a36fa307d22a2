// `add_norm`, and the normalisation of one row.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

// `out` may be `in`. The variance is taken about the mean, in a pass of its own, so that a large mean costs no digits.
inline void normalize(const float* in, const Norm& norm, int width, float* out) {
  float mean = 0;
  if (norm.kind == NormKind::layer) {
    Floats sum{};
    for (int i = 0; i < width; i += lanes) sum += load(in + i, width - i);
    mean = sum_of(sum) / static_cast<float>(width);
  }
  Floats squares{};
  for (int i = 0; i < width; i += lanes) {
    const Floats centred = first_lanes(width - i) ? load(in + i, width - i) - mean : Floats{};
    squares = multiply_add(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + norm.epsilon);
  for (int i = 0; i < width; i += lanes) {
    Floats result = (load(in + i, width - i) - mean) * factor * load(norm.gain + i, width - i);
    if (norm.bias != nullptr) result += load(norm.bias + i, width - i);
    store(out + i, result, width - i);
  }
}

inline void add_norm_row(const AddNorm& op, int64_t row) {
  const int width = op.residual.num_columns;
  const int64_t source = op.gather != nullptr ? op.gather[row] : row;
  float* residual = row_of(op.residual, source);
  float* out = row_of(op.out, row);
  if (op.delta.data == nullptr) return normalize(residual, op.norm, width, out);
  const float* delta = row_of(op.delta, source);
  float* sum = op.gather != nullptr ? out : residual;
  for (int i = 0; i < width; i += lanes)
    store(sum + i, load(residual + i, width - i) + load(delta + i, width - i), width - i);
  normalize(sum, op.norm, width, out);
}

inline void add_norm(const Context& context, const AddNorm& op) {
  for_each_row(*context.pool, op.out.num_rows, op.out.num_columns, [&](int64_t row) { add_norm_row(op, row); });
}

}  // namespace
}  // namespace tessera::cpu
