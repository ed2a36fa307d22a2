#include "cpu/weights.h"

#include <algorithm>
#include <cstring>

namespace tessera::cpu {
namespace {

// Rows move in pieces this long, so that the part of a panel being filled stays in the first-level cache.
constexpr int piece = 128;
constexpr int rows_per_task = 64;

template <size_t Size>
void copy_units(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride, int count) {
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) std::memcpy(to + i * to_stride * Size, from + i * from_stride * Size, Size);
}

// Strides are in units, of 2 or 4 bytes.
void copy_strided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride, int64_t unit_bytes,
                  int count) {
  (unit_bytes == 4 ? copy_units<4> : copy_units<2>)(from, from_stride, to, to_stride, count);
}

const std::byte* element_of(const HostRows& rows, int64_t row, int64_t column) {
  return static_cast<const std::byte*>(rows.data) +
         (row * rows.row_stride + column * rows.column_stride) * size_of(rows.dtype);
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

}  // namespace

void Packing::read(const HostRows& rows, int32_t row, int32_t column, int count, float* to) const {
  if (rows.column_stride == 1) return widen_row(element_of(rows, row, column), rows.dtype, count, to);
  for (int done = 0; done < count; done += piece) {
    const int size = std::min(piece, count - done);
    std::byte gathered[piece * sizeof(float)];
    copy_strided(element_of(rows, row, column + done), rows.column_stride, gathered, 1, size_of(rows.dtype), size);
    widen_row(gathered, rows.dtype, size, to + done);
  }
}

Panels::Place Panels::place(int32_t row) const {
  const int64_t expert = row / weight_.num_outputs;
  const int output = row % weight_.num_outputs;
  const int result = output % num_results();
  return {.panel = expert * count() + result / results_per_panel(),
          .vector = weight_.gated ? output / num_results() : output / packing_.lanes % 2,
          .lane = result % packing_.lanes};
}

std::byte* Panels::element(int32_t row, int32_t column) const {
  const auto [panel, vector, lane] = place(row);
  const bool pairs_vectors = weight_.dtype == DType::bf16 && lane_inputs_ == 1;
  const int slot = pairs_vectors ? 2 * lane + vector : (vector * packing_.lanes + lane) * lane_inputs_;
  const int64_t index = panel * panel_elements() + int64_t{2} * packing_.lanes * column + slot;
  return static_cast<std::byte*>(weight_.data) + index * size_of(weight_.dtype);
}

void Panels::write(int32_t row, int32_t column, const std::byte* elements, int count) const {
  const int64_t unit_bytes = lane_inputs_ * size_of(weight_.dtype);
  copy_strided(elements, 1, element(row, column), 2 * packing_.lanes, unit_bytes, count / lane_inputs_);
  if (count % lane_inputs_ == 0) return;
  // A row's last input has no neighbour, and whatever lay in its place might be a NaN.
  const std::byte pair[] = {elements[2 * count - 2], elements[2 * count - 1], {}, {}};
  std::memcpy(element(row, column + count - 1), pair, sizeof pair);
}

void Panels::write_rounded(int32_t row, int32_t column, const float* values, int count) const {
  std::byte elements[piece * sizeof(float)];
  packing_.narrow_row(values, count, weight_.dtype, elements);
  write(row, column, elements, count);
}

void Panels::pack_rows(ThreadPool& pool, int32_t first_row, const HostRows& rows) const {
  for_each_piece(pool, rows.num_rows, weight_.num_inputs, [&](int32_t row, int32_t column, int count) {
    if (rows.dtype == weight_.dtype && rows.column_stride == 1) {
      return write(first_row + row, column, element_of(rows, row, column), count);
    }
    float values[piece];
    packing_.read(rows, row, column, count, values);
    write_rounded(first_row + row, column, values, count);
  });
}

void Panels::randomize(ThreadPool& pool, uint64_t seed, float deviation) const {
  for_each_piece(pool, weight_.num_experts * weight_.num_outputs, weight_.num_inputs,
                 [&](int32_t row, int32_t column, int count) {
                   float values[piece];
                   packing_.random_row(seed, row, column, count, deviation, values);
                   write_rounded(row, column, values, count);
                 });
}

void Panels::add_row(int32_t row, float scale, float* out) const {
  for (int32_t column = 0; column < weight_.num_inputs; column += piece) {
    const int count = std::min(piece, weight_.num_inputs - column);
    std::byte gathered[piece * sizeof(float)];
    copy_strided(element(row, column), 2 * packing_.lanes, gathered, 1, lane_inputs_ * size_of(weight_.dtype),
                 ceil_div(count, lane_inputs_));
    float values[piece];
    packing_.widen_row(gathered, weight_.dtype, count, values);
    for (int i = 0; i < count; ++i) out[column + i] += scale * values[i];
  }
}

}  // namespace tessera::cpu
