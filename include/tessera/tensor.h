// A dense, row-major array in host, pinned or device memory. A buffer of typed elements is a tensor of one dimension.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tessera/dtype.h"
#include "tessera/stream.h"

namespace tessera {

// Outermost first. No dimensions at all is one element.
using Shape = std::vector<int64_t>;

// Copies, slices and views share the elements and keep them alive; each has a shape of its own. Every misuse throws
// an Error. Wherever device memory takes part, `stream` must be a GPU's, and the work is done in its order.
class Tensor {
 public:
  // No elements, and no memory.
  Tensor() = default;
  // The elements are unspecified.
  Tensor(DType dtype, Shape shape, Memory memory = Memory::host, const Stream& stream = {});
  // The first elements of a buffer, which may be larger.
  Tensor(Buffer buffer, DType dtype, Shape shape);

  // The caller's memory, which must outlive the tensor.
  template <class T>
  static Tensor wrap(T* data, Shape shape, Memory memory = Memory::host) {
    Buffer buffer = Buffer::wrap(data, bytes_of(dtype_of<T>, shape), memory);
    return {std::move(buffer), dtype_of<T>, std::move(shape)};
  }

  // A copy in host memory, of one dimension.
  template <class T>
  static Tensor from(const std::vector<T>& values) {
    Tensor tensor(dtype_of<T>, {std::ssize(values)});
    std::copy(values.begin(), values.end(), tensor.data<T>());
    return tensor;
  }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  Memory memory() const { return buffer_.memory(); }
  const Buffer& buffer() const { return buffer_; }
  // In elements.
  int64_t size() const { return size_bytes() / size_of(dtype_); }
  int64_t size_bytes() const { return buffer_ ? bytes_of(dtype_, shape_) : 0; }
  // The elements that fit without moving.
  int64_t capacity() const { return buffer_.size_bytes() / size_of(dtype_); }
  bool empty() const { return size() == 0; }

  void* data() const { return buffer_.get(); }
  // T must be the tensor's type.
  template <class T>
  T* data() const {
    return static_cast<T*>(checked_data(dtype_of<T>, false));
  }
  // The same, and only in host or pinned memory.
  template <class T>
  std::span<T> values() const {
    return {static_cast<T*>(checked_data(dtype_of<T>, true)), static_cast<size_t>(size())};
  }

  // Along the first dimension. Without a count, to its end.
  Tensor slice(int64_t first, int64_t count) const;
  Tensor slice(int64_t first) const;
  // One entry of the first dimension, without that dimension.
  Tensor operator[](int64_t index) const;
  // Any shape within the capacity.
  Tensor view(Shape shape) const;
  // Without, or with, a dimension of 1 at that place.
  Tensor squeeze(int dimension) const;
  Tensor unsqueeze(int dimension) const;

  // To a shape of as many elements.
  void reshape(Shape shape);
  // To any shape, keeping the first elements. Beyond the capacity it grows as its Buffer does.
  void resize(Shape shape);

  // From a tensor of the same type and number of elements, that does not overlap this one.
  void copy_from(const Tensor& source, const Stream& stream = {}) const;
  // A copy. One in host memory is complete on return.
  Tensor to(Memory memory, const Stream& stream = {}) const;
  void zero(const Stream& stream = {}) const;

 private:
  static int64_t bytes_of(DType dtype, const Shape& shape);
  void* checked_data(DType dtype, bool on_host) const;

  Buffer buffer_;
  DType dtype_ = DType::fp32;
  Shape shape_{0};
};

// "int32 [2, 3] in host memory: 1 2 3 4 5 6". It shows the first 16 elements, unless they are a device's.
std::string to_string(const Tensor& tensor);

}  // namespace tessera
