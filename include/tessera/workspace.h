// Carves one allocation into aligned pieces. The same carving code, run on no memory, gives the size to allocate.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tessera/dtype.h"

namespace tessera {

// A view of a row-major matrix whose rows may be padded.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::fp32;
  int32_t num_rows = 0;
  int32_t num_columns = 0;
  int64_t stride = 0;  // elements from one row to the next

  void* row(int64_t index) const { return static_cast<std::byte*>(data) + index * stride * size_of(dtype); }

  Matrix first_rows(int32_t count) const { return {data, dtype, count, num_columns, stride}; }
};

// It never touches the memory, which may be a device's.
class Workspace {
 public:
  static constexpr int64_t alignment_bytes = 128;

  // Without a base it only measures, and every piece is null. An empty piece is null too. The alignment is a power of
  // two, and the base must have it.
  explicit Workspace(void* base = nullptr, int64_t alignment = alignment_bytes);

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_piece(count, sizeof(T), alignof(T)));
  }

  // Every row is aligned.
  Matrix take_matrix(DType dtype, int32_t num_rows, int32_t num_columns);

  int64_t used_bytes() const { return used_bytes_; }

 private:
  void* take_piece(int64_t count, int64_t element_bytes, int64_t element_alignment);

  std::byte* base_;
  int64_t alignment_;
  int64_t used_bytes_ = 0;
};

}  // namespace tessera
