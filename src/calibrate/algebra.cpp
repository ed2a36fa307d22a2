#include "calibrate/algebra.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <numeric>

#include "base/workspace.h"
#include "cpu/machine.h"

namespace tessera {

HostMatrix::HostMatrix(int32_t num_rows, int32_t num_columns) {
  Workspace measured;
  view_ = measured.take_matrix(DType::fp32, num_rows, num_columns);
  memory_ = Stream().allocate(measured.used_bytes());
  view_.data = std::memset(memory_.get(), 0, measured.used_bytes());
}

Matrix HostMatrix::block(int32_t first_row, int32_t num_rows, int32_t first_column, int32_t num_columns) const {
  return {static_cast<float*>(view_.row(first_row)) + first_column, DType::fp32, num_rows, num_columns, view_.stride};
}

HostRows rows_of(const Matrix& matrix) { return {matrix.data, matrix.dtype, matrix.num_rows, matrix.stride, 1}; }

HostRows columns_of(const Matrix& matrix) { return {matrix.data, matrix.dtype, matrix.num_columns, 1, matrix.stride}; }

Algebra::Algebra(Backend& backend, int num_threads)
    : backend_(backend), pool_(num_threads > 0 ? num_threads : cpu::usable_cores()) {}

void Algebra::for_each(int32_t count, const std::function<void(int32_t)>& task) {
  constexpr int32_t run = 16;
  pool_.run(ceil_div(count, run), [&](int64_t number, int) {
    const auto first = static_cast<int32_t>(number * run);
    for (int32_t index = first; index < std::min(first + run, count); ++index) task(index);
  });
}

void Algebra::multiply(const Matrix& left, const HostRows& right, const Matrix& out) {
  Weight weight{.dtype = DType::fp32, .num_outputs = right.num_rows, .num_inputs = left.num_columns};
  if (const int64_t bytes = backend_.weight_bytes(weight); bytes > packed_bytes_) {
    packed_ = backend_.allocate(bytes);
    packed_bytes_ = bytes;
  }
  weight.data = packed_.get();
  backend_.pack_rows(weight, 0, right);
  backend_.linear({.in = left, .weight = weight, .out = out});
}

void Algebra::add_products(const Matrix& columns, HostMatrix& sum) {
  const int32_t size = columns.num_rows;
  const int32_t block = size > 2048 ? 512 : 128;
  HostMatrix part(size, block);
  for (int32_t first = 0; first < size; first += block) {
    const int32_t count = std::min(block, size - first);
    Matrix below = columns.first_rows(size - first);
    below.data = columns.row(first);
    multiply(below, rows_of(below.first_rows(count)), part.block(0, below.num_rows, 0, count));
    for_each(below.num_rows, [&](int32_t row) {
      float* to = sum[first + row] + first;
      std::transform(to, to + count, part[row], to, std::plus());
    });
  }
}

// A block of columns at a time: one product takes off what the columns before it explain, and substitution does the
// rest.
bool Algebra::cholesky(HostMatrix& matrix) {
  constexpr int32_t block = 64;
  const int32_t size = matrix.num_rows();
  HostMatrix explained(size, block);
  HostMatrix corner(block, block);  // the transpose of L's block on the diagonal
  for (int32_t first = 0; first < size; first += block) {
    const int32_t count = std::min(block, size - first);
    if (first > 0) {
      multiply(matrix.block(first, size - first, 0, first), rows_of(matrix.block(first, count, 0, first)),
               explained.block(0, size - first, 0, count));
    }
    const auto solve = [&](int32_t row, int32_t length) {
      float* values = matrix[first + row] + first;
      std::transform(values, values + length, explained[row], values, std::minus());
      for (int32_t column = 0; column < length; ++column) {
        const float* factors = corner[column];
        const float value = values[column] /= factors[column];
        for (int32_t later = column + 1; later < length; ++later) values[later] -= value * factors[later];
      }
      return values;
    };
    for (int32_t row = 0; row < count; ++row) {
      float* values = solve(row, row);
      const double pivot = values[row] - explained[row][row] - std::inner_product(values, values + row, values, 0.0);
      if (!(pivot > 0)) return false;
      values[row] = static_cast<float>(std::sqrt(pivot));
      for (int32_t column = 0; column <= row; ++column) corner[column][row] = values[column];
    }
    for_each(size - first - count, [&](int32_t row) { solve(count + row, count); });
  }
  return true;
}

std::vector<float> Algebra::output_errors(const HostMatrix& errors, const Matrix& products) {
  HostMatrix weighted(errors.num_rows(), errors.num_columns());
  multiply(errors.view(), rows_of(products), weighted.view());
  std::vector<float> sums(errors.num_rows());
  for_each(errors.num_rows(), [&](int32_t row) {
    sums[row] = std::transform_reduce(errors[row], errors[row] + errors.num_columns(), weighted[row], 0.f);
  });
  return sums;
}

}  // namespace tessera
