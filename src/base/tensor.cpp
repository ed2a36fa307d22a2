// A tensor is a Buffer with a type and a shape, so all that is here is their arithmetic and its checks.
#include "tessera/tensor.h"

#include <cstring>
#include <functional>

#include "base/format.h"

namespace tessera {
namespace {

constexpr int64_t max_shown_elements = 16;

std::string text_of(const Shape& shape) {
  std::string text;
  for (const int64_t length : shape) text += format_text("{}{}", text.empty() ? "" : ", ", length);
  return "[" + text + "]";
}

void check_reach(const Stream& stream, Memory memory) {
  if (memory == Memory::device && !stream.gpu()) {
    fail("device memory needs a GPU's stream. Pass one from Stream::on_gpu().");
  }
}

std::string element_text(const Tensor& tensor, int64_t index) {
  const std::byte* element = tensor.buffer().get() + index * size_of(tensor.dtype());
  const auto as = [element](auto value) {
    std::memcpy(static_cast<void*>(&value), element, sizeof value);
    return format_text("{}", value);
  };
  switch (tensor.dtype()) {
    case DType::uint8:
    case DType::boolean:
      return as(uint8_t{});
    case DType::int32:
      return as(int32_t{});
    case DType::uint32:
      return as(uint32_t{});
    case DType::int64:
      return as(int64_t{});
    case DType::uint64:
      return as(uint64_t{});
    case DType::pointer:
      return as(static_cast<void*>(nullptr));
    default:
      float value = 0;
      convert(element, tensor.dtype(), &value, DType::fp32, 1);
      return format_text("{}", value);
  }
}

}  // namespace

Tensor::Tensor(DType dtype, Shape shape, Memory memory, const Stream& stream)
    : buffer_(stream.allocate(bytes_of(dtype, shape), memory)), dtype_(dtype), shape_(std::move(shape)) {}

Tensor::Tensor(Buffer buffer, DType dtype, Shape shape)
    : buffer_(std::move(buffer)), dtype_(dtype), shape_(std::move(shape)) {
  if (const int64_t bytes = bytes_of(dtype_, shape_); bytes > buffer_.size_bytes()) {
    fail("{} {} takes {} bytes, but its memory has only {}.", name_of(dtype_), text_of(shape_), bytes,
         buffer_.size_bytes());
  }
  if (reinterpret_cast<uintptr_t>(data()) % size_of(dtype_) != 0) {
    fail("the address of {} elements must be a multiple of {}.", name_of(dtype_), size_of(dtype_));
  }
}

// The dimensions beside a 0 must not overflow either, since a slice or an index leaves them alone.
int64_t Tensor::bytes_of(DType dtype, const Shape& shape) {
  int64_t bytes = size_of(dtype);
  for (const int64_t length : shape) {
    if (length < 0) fail("the shape {} has a negative dimension.", text_of(shape));
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(length, 1), &bytes)) {
      fail("the shape {} is too large to count its bytes in 64 bits.", text_of(shape));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

void* Tensor::checked_data(DType dtype, bool on_host) const {
  if (dtype != dtype_) fail("the tensor holds {}, but is read as {}.", name_of(dtype_), name_of(dtype));
  if (on_host && memory() == Memory::device) {
    fail("the host cannot read device memory. Copy the tensor with to(Memory::host, stream).");
  }
  return data();
}

Tensor Tensor::slice(int64_t first, int64_t count) const {
  if (shape_.empty() || first < 0 || count < 0 || count > shape_[0] - first) {
    fail("{} entries from index {} on do not lie within the shape {}.", count, first, text_of(shape_));
  }
  Shape shape = shape_;
  shape[0] = 1;
  const int64_t entry_bytes = bytes_of(dtype_, shape);
  shape[0] = count;
  return {buffer_.slice(first * entry_bytes, count * entry_bytes), dtype_, std::move(shape)};
}

Tensor Tensor::slice(int64_t first) const {
  return slice(first, shape_.empty() || first < 0 || first > shape_[0] ? 0 : shape_[0] - first);
}

Tensor Tensor::operator[](int64_t index) const { return slice(index, 1).squeeze(0); }

Tensor Tensor::view(Shape shape) const { return {buffer_.slice(0, buffer_.size_bytes()), dtype_, std::move(shape)}; }

Tensor Tensor::squeeze(int dimension) const {
  if (dimension < 0 || dimension >= std::ssize(shape_) || shape_[dimension] != 1) {
    fail("the shape {} has no dimension of 1 at place {}.", text_of(shape_), dimension);
  }
  Shape shape = shape_;
  shape.erase(shape.begin() + dimension);
  return view(std::move(shape));
}

Tensor Tensor::unsqueeze(int dimension) const {
  if (dimension < 0 || dimension > std::ssize(shape_)) {
    fail("the shape {} has no place {} for a new dimension.", text_of(shape_), dimension);
  }
  Shape shape = shape_;
  shape.insert(shape.begin() + dimension, 1);
  return view(std::move(shape));
}

void Tensor::reshape(Shape shape) {
  if (bytes_of(dtype_, shape) != size_bytes()) {
    fail("the shapes {} and {} differ in their number of elements. Use resize().", text_of(shape_), text_of(shape));
  }
  shape_ = std::move(shape);
}

void Tensor::resize(Shape shape) {
  if (const int64_t bytes = bytes_of(dtype_, shape); bytes > buffer_.size_bytes()) buffer_.resize(bytes);
  shape_ = std::move(shape);
}

void Tensor::copy_from(const Tensor& source, const Stream& stream) const {
  if (source.dtype_ != dtype_ || source.size() != size()) {
    fail("cannot copy {} {} into {} {}: the types and the numbers of elements must be the same.",
         name_of(source.dtype_), text_of(source.shape_), name_of(dtype_), text_of(shape_));
  }
  check_reach(stream, memory());
  check_reach(stream, source.memory());
  const std::byte *to = buffer_.get(), *from = source.buffer_.get();
  if (std::less()(to, from + size_bytes()) && std::less()(from, to + size_bytes())) {
    fail("cannot copy between tensors that overlap. Copy the source with to() first.");
  }
  stream.copy(data(), from, size_bytes());
}

Tensor Tensor::to(Memory memory, const Stream& stream) const {
  Tensor copy(dtype_, shape_, memory, stream);
  copy.copy_from(*this, stream);
  if (memory == Memory::host) stream.synchronize();
  return copy;
}

void Tensor::zero(const Stream& stream) const {
  check_reach(stream, memory());
  stream.zero(data(), size_bytes());
}

std::string to_string(const Tensor& tensor) {
  std::string text =
      format_text("{} {} in {} memory", name_of(tensor.dtype()), text_of(tensor.shape()), name_of(tensor.memory()));
  if (tensor.memory() == Memory::device) return text;
  for (int64_t index = 0; index < std::min(tensor.size(), max_shown_elements); ++index) {
    text += (index == 0 ? ": " : " ") + element_text(tensor, index);
  }
  return tensor.size() > max_shown_elements ? text + " ..." : text;
}

}  // namespace tessera
