// Element types, and their conversions on the host.
#pragma once

#include <cstdint>
#include <string_view>

namespace tessera {

enum class DType : uint8_t { fp32, bf16, fp16, fp8, int8 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::fp32 ? 4 : dtype >= DType::fp8 ? 1 : 2; }

std::string_view name_of(DType dtype);

// Converts `count` consecutive elements, rounding to nearest even; fp8 (E4M3) and int8 saturate. Neither side needs to
// be aligned.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count);

}  // namespace tessera
