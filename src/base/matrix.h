// A view of a row-major matrix in a back end's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace tessera {

struct Matrix {
  void* data = nullptr;  // 128-byte aligned; null for an operand that is left out
  DType dtype = DType::fp32;
  int32_t num_rows = 0;
  int32_t num_columns = 0;
  int64_t stride = 0;  // elements from one row to the next: a multiple of 8

  void* row(int64_t index) const { return static_cast<std::byte*>(data) + index * stride * size_of(dtype); }

  Matrix first_rows(int32_t count) const { return {data, dtype, count, num_columns, stride}; }
};

}  // namespace tessera
