#include "cpu/weights.h"

#include <algorithm>
#include <cstring>

#include "base/random.h"

namespace tessera::cpu {
namespace {

// Rows move in pieces this long, so that the part of a panel being filled stays in the first-level cache.
constexpr int piece = 128;
constexpr int rows_per_task = 64;

template <size_t Size>
void copy_elements(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride, int count) {
  for (int i = 0; i < count; ++i) std::memcpy(to + i * to_stride * Size, from + i * from_stride * Size, Size);
}

// Calls `visit(row, column, count)` for pieces that cover a matrix.
template <class Visit>
void for_each_piece(ThreadPool& pool, int32_t num_rows, int32_t num_columns, const Visit& visit) {
  pool.run(ceil_div(num_rows, rows_per_task), [&](int64_t task, int) {
    const auto first = static_cast<int32_t>(task * rows_per_task);
    const int32_t end = std::min(first + rows_per_task, num_rows);
    for (int32_t column = 0; column < num_columns; column += piece) {
      for (int32_t row = first; row < end; ++row) visit(row, column, std::min(piece, num_columns - column));
    }
  });
}

void copy_strided(const void* from, int64_t from_stride, void* to, int64_t to_stride, DType dtype, int count) {
  const auto copy = dtype == DType::fp32 ? copy_elements<4> : copy_elements<2>;
  copy(static_cast<const std::byte*>(from), from_stride, static_cast<std::byte*>(to), to_stride, count);
}

}  // namespace

void read_strided(const void* from, int64_t stride, DType dtype, int count, float* to) {
  if (stride == 1) return convert(from, dtype, to, DType::fp32, count);
  for (int done = 0; done < count; done += piece) {
    const int size = std::min(piece, count - done);
    std::byte gathered[piece * sizeof(float)];
    copy_strided(static_cast<const std::byte*>(from) + done * stride * size_of(dtype), stride, gathered, 1, dtype,
                 size);
    convert(gathered, dtype, to + done, DType::fp32, size);
  }
}

Panels::Place Panels::place(int32_t row) const {
  const int64_t expert = row / weight_.num_outputs;
  const int output = row % weight_.num_outputs;
  const int result = output % num_results();
  return {.panel = expert * count() + result / results_per_panel(),
          .vector = weight_.gated ? output / num_results() : output / lanes_ % 2,
          .lane = result % lanes_};
}

std::byte* Panels::element(int32_t row, int32_t column) const {
  const auto [panel, vector, lane] = place(row);
  // In bf16 the two vectors are interleaved: one load, a shift and a mask then widen both.
  const int slot = weight_.dtype == DType::bf16 ? 2 * lane + vector : vector * lanes_ + lane;
  const int64_t index = panel * panel_elements() + int64_t{2} * lanes_ * column + slot;
  return static_cast<std::byte*>(weight_.data) + index * size_of(weight_.dtype);
}

void Panels::write(int32_t row, int32_t column, const void* values, DType dtype, int count) const {
  std::byte converted[piece * sizeof(float)];
  convert(values, dtype, converted, weight_.dtype, count);
  copy_strided(converted, 1, element(row, column), 2 * lanes_, weight_.dtype, count);
}

void Panels::pack_rows(ThreadPool& pool, int32_t first_row, const HostRows& rows) const {
  for_each_piece(pool, rows.num_rows, weight_.num_inputs, [&](int32_t row, int32_t column, int count) {
    const std::byte* source = static_cast<const std::byte*>(rows.data) +
                              (row * rows.row_stride + column * rows.column_stride) * size_of(rows.dtype);
    std::byte gathered[piece * sizeof(float)];
    if (rows.column_stride != 1) {
      copy_strided(source, rows.column_stride, gathered, 1, rows.dtype, count);
      source = gathered;
    }
    write(first_row + row, column, source, rows.dtype, count);
  });
}

void Panels::randomize(ThreadPool& pool, uint64_t seed, float deviation) const {
  for_each_piece(pool, weight_.num_experts * weight_.num_outputs, weight_.num_inputs,
                 [&](int32_t row, int32_t column, int count) {
                   float values[piece];
                   for (int i = 0; i < count; ++i) values[i] = random_weight(seed, row, column + i, deviation);
                   write(row, column, values, DType::fp32, count);
                 });
}

void Panels::add_row(int32_t row, float scale, float* out) const {
  for (int32_t column = 0; column < weight_.num_inputs; column += piece) {
    const int count = std::min(piece, weight_.num_inputs - column);
    float values[piece];
    read_strided(element(row, column), 2 * lanes_, weight_.dtype, count, values);
    for (int i = 0; i < count; ++i) out[column + i] += scale * values[i];
  }
}

}  // namespace tessera::cpu
