// `adapt`. Neighbouring tokens may have different adapters, so each result is a dot product of its own.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

template <class T>
inline float dot(const float* left, const T* right, int count) {
  Floats sum{};
  int i = 0;
  for (; i + lanes <= count; i += lanes) sum = multiply_add(load(left + i), load(right + i), sum);
  if (i < count) sum = multiply_add(load_few(left + i, count - i), load_few(right + i, count - i), sum);
  return sum_of(sum);
}

inline int64_t adapter_of(const Batch& batch, int64_t token) {
  const int32_t slice = batch.token_slices[token];
  return slice < 0 ? no_adapter : batch.slices[slice].adapter;
}

template <class T>
void project_down(const Adapt& op, int64_t token, int index) {
  const int64_t adapter = adapter_of(op.batch, token);
  if (adapter == no_adapter) return;
  const int64_t row = adapter * op.weights.num_parts * op.weights.rank + index;
  const T* down = static_cast<const T*>(op.weights.down) + row * op.in.num_columns;
  row_of(op.low, token)[index] = dot(row_of(op.in, token), down, op.in.num_columns);
}

template <class T>
void project_up(const Adapt& op, int64_t token, int first_output, int end) {
  const int64_t adapter = adapter_of(op.batch, token);
  float* out = row_of(op.out, token);
  if (adapter == no_adapter) return std::fill(out + first_output, out + end, 0.f);
  const int rank = op.weights.rank;
  const T* up = static_cast<const T*>(op.weights.up) + adapter * op.out.num_columns * rank;
  for (int output = first_output, part = 0; output < end; ++output) {
    while (part + 1 < op.weights.num_parts && output >= op.weights.part_ends[part]) ++part;
    out[output] = dot(row_of(op.low, token) + part * rank, up + int64_t{output} * rank, rank);
  }
}

inline void adapt(const Context& context, const Adapt& op) {
  constexpr int run = 256;  // outputs
  const int num_low = op.weights.num_parts * op.weights.rank;
  const int num_runs = ceil_div(op.out.num_columns, run);
  with_element_type(op.weights.dtype, [&]<class T>(T) {
    for_each_row(*context.pool, op.batch.num_tokens * num_low, op.in.num_columns / 4,
                 [&](int64_t index) { project_down<T>(op, index / num_low, static_cast<int>(index % num_low)); });
    for_each_row(*context.pool, op.batch.num_tokens * num_runs, 16 * run, [&](int64_t index) {
      const auto first = static_cast<int>(index % num_runs * run);
      project_up<T>(op, index / num_runs, first, std::min(first + run, op.out.num_columns));
    });
  });
}

}  // namespace
}  // namespace tessera::cpu
