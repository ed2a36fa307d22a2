// Element types, and their conversions on the host.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tessera {

// fp8 is E4M3.
enum class DType : uint8_t { fp32, bf16, fp16, fp8, int8, uint8, int32, uint32, int64, uint64, boolean, pointer };

// In bytes.
constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::bf16 || dtype == DType::fp16) return 2;
  if (dtype == DType::fp32 || dtype == DType::int32 || dtype == DType::uint32) return 4;
  return dtype == DType::int64 || dtype == DType::uint64 || dtype == DType::pointer ? 8 : 1;
}

std::string_view name_of(DType dtype);

// The DType of a C++ type. Specialize it for a 16-bit or 8-bit float type of your own.
template <class T>
struct DTypeOf;
template <>
struct DTypeOf<float> : std::integral_constant<DType, DType::fp32> {};
template <>
struct DTypeOf<int8_t> : std::integral_constant<DType, DType::int8> {};
template <>
struct DTypeOf<uint8_t> : std::integral_constant<DType, DType::uint8> {};
template <>
struct DTypeOf<int32_t> : std::integral_constant<DType, DType::int32> {};
template <>
struct DTypeOf<uint32_t> : std::integral_constant<DType, DType::uint32> {};
template <>
struct DTypeOf<int64_t> : std::integral_constant<DType, DType::int64> {};
template <>
struct DTypeOf<uint64_t> : std::integral_constant<DType, DType::uint64> {};
template <>
struct DTypeOf<bool> : std::integral_constant<DType, DType::boolean> {};
template <class T>
struct DTypeOf<T*> : std::integral_constant<DType, DType::pointer> {};

template <class T>
inline constexpr DType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

// Converts `count` consecutive elements among fp32, bf16, fp16, fp8 and int8, rounding to nearest even; fp8 and int8
// saturate. Any other type converts only to itself. Neither side needs to be aligned.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count);

}  // namespace tessera
