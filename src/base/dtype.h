// Element types, and their conversions on the host.
#pragma once

#include <cstdint>
#include <string_view>

namespace tessera {

enum class DType : uint8_t { fp32, bf16, fp16 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::fp32 ? 4 : 2; }

std::string_view name_of(DType dtype);

// Converts `count` consecutive elements, rounding to nearest even. Neither side needs to be aligned.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count);

}  // namespace tessera
