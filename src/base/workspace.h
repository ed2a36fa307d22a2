// Carves one allocation into aligned pieces. The same carving code, run on no memory, gives the size to allocate.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/matrix.h"
#include "base/portable.h"

namespace tessera {

class Workspace {
 public:
  static constexpr int64_t alignment_bytes = 128;

  // Without a base it only measures, and every piece is null. An empty piece is null too.
  explicit Workspace(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    void* piece = base_ != nullptr && count > 0 ? base_ + used_bytes_ : nullptr;
    used_bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), alignment_bytes);
    return static_cast<T*>(piece);
  }

  Matrix take_matrix(DType dtype, int32_t num_rows, int32_t num_columns) {
    const int64_t stride = round_up(int64_t{num_columns}, alignment_bytes / size_of(dtype));
    return {take<std::byte>(num_rows * stride * size_of(dtype)), dtype, num_rows, num_columns, stride};
  }

  int64_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* base_;
  int64_t used_bytes_ = 0;
};

}  // namespace tessera
