#include "base/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "base/format.h"
#include "base/fp8.h"

namespace tessera {
namespace {

#ifdef __aarch64__
using Half = __fp16;  // there, GCC 12 has _Float16 only in C
#else
using Half = _Float16;
#endif

uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

template <class T>
T read(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void write(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

float load(const std::byte* at, DType dtype) {
  if (dtype == DType::fp8) return decode_fp8(read<uint8_t>(at));
  if (dtype == DType::int8) return read<int8_t>(at);
  if (dtype == DType::bf16) return std::bit_cast<float>(uint32_t{read<uint16_t>(at)} << 16);
  return dtype == DType::fp16 ? static_cast<float>(read<Half>(at)) : read<float>(at);
}

void store(std::byte* at, DType dtype, float value) {
  switch (dtype) {
    case DType::fp32:
      return write(at, value);
    case DType::bf16:
      return write(at, to_bf16(value));
    case DType::fp16:
      return write(at, static_cast<Half>(value));
    case DType::fp8:
      return write(at, encode_fp8(value));
    default:
      return write(at, static_cast<int8_t>(std::fmin(std::fmax(std::rint(value), -128), 127)));
  }
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array names{"fp32",  "bf16",   "fp16",  "fp8",    "int8", "uint8",
                             "int32", "uint32", "int64", "uint64", "bool", "pointer"};
  return names.at(static_cast<size_t>(dtype));
}

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count) {
  if (count < 0) fail("cannot convert {} elements. The count must not be negative.", count);
  if (from_dtype == to_dtype) {
    std::memcpy(to, from, count * size_of(to_dtype));
    return;
  }
  if (from_dtype > DType::int8 || to_dtype > DType::int8) {
    fail("cannot convert {} to {}: only fp32, bf16, fp16, fp8 and int8 convert.", name_of(from_dtype),
         name_of(to_dtype));
  }
  for (int64_t i = 0; i < count; ++i) {
    const float value = load(static_cast<const std::byte*>(from) + i * size_of(from_dtype), from_dtype);
    store(static_cast<std::byte*>(to) + i * size_of(to_dtype), to_dtype, value);
  }
}

}  // namespace tessera
