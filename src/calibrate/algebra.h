// The fp32 matrix work of calibration. Large products run on the CPU back end's own Linear.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "cpu/thread_pool.h"
#include "ops/backend.h"

namespace tessera {

// Starts as zeros, and is aligned as a Matrix must be.
class HostMatrix {
 public:
  HostMatrix() = default;
  HostMatrix(int32_t num_rows, int32_t num_columns);

  int32_t num_rows() const { return view_.num_rows; }
  int32_t num_columns() const { return view_.num_columns; }
  float* operator[](int64_t row) { return static_cast<float*>(view_.data) + row * view_.stride; }
  const float* operator[](int64_t row) const { return static_cast<float*>(view_.data) + row * view_.stride; }

  const Matrix& view() const { return view_; }
  // `first_column` is a multiple of 32.
  Matrix block(int32_t first_row, int32_t num_rows, int32_t first_column, int32_t num_columns) const;

 private:
  Buffer memory_;
  Matrix view_;
};

HostRows rows_of(const Matrix& matrix);
HostRows columns_of(const Matrix& matrix);

class Algebra {
 public:
  // 0 threads is as many as the process may use. The CPU back end must be configured before any product.
  Algebra(Backend& backend, int num_threads);

  // Calls `task` for each index below `count`, on all threads. It must not throw.
  void for_each(int32_t count, const std::function<void(int32_t)>& task);

  // out = left * right^T. Each of `right`'s rows is as long as `left`'s.
  void multiply(const Matrix& left, const HostRows& right, const Matrix& out);

  // sum += columns * columns^T, on and below the diagonal. The rest of `sum` may change too.
  void add_products(const Matrix& columns, HostMatrix& sum);

  // Replaces the lower triangle of a symmetric matrix with L, where matrix = L * L^T. Returns false, with the matrix
  // spoilt, if it is not positive definite.
  bool cholesky(HostMatrix& matrix);

  // error[i] * products * error[i]^T for each row: how much a weight's error changes its output.
  std::vector<float> output_errors(const HostMatrix& errors, const Matrix& products);

 private:
  Backend& backend_;
  cpu::ThreadPool pool_;
  Buffer packed_;
  int64_t packed_bytes_ = 0;
};

}  // namespace tessera
