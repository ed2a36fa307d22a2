// Rounding to 8 and 4 bits: of activations for the weight that reads them, and of weights as they are loaded.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

// Ties go to the even integer. For magnitudes below 2^22.
inline Ints nearest_integers(Floats x) { return Ints(x + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }

// A NaN counts as an infinity, so that a scale carries it on where integer codes cannot.
inline float largest_magnitude(const float* values, int count) {
  Floats largest{};
  for (int i = 0; i < count; i += lanes) {
    const auto magnitude = Floats(Ints(load(values + i, count - i)) & 0x7fffffff);
    largest = larger(largest, smaller(magnitude, splat(infinity)));
  }
  return largest_of(largest);
}

// nearest_code() of each value.
inline void encode(const float* values, int count, Codes codes, GroupScale group, uint8_t* out) {
  int i = 0;
  if (codes != Codes::fp8) {
    const Floats lowest = splat((codes == Codes::int4 ? 0 : -128) - group.zero_point);
    const Floats highest = splat((codes == Codes::int4 ? 15 : 127) - group.zero_point);
    for (; i + lanes <= count; i += lanes) {
      const Floats clamped = smaller(larger(load(values + i) / group.scale, lowest), highest);
      store_bytes(out + i, nearest_integers(clamped) + group.zero_point);
    }
  }
  for (; i < count; ++i) out[i] = nearest_code(codes, group, values[i]);
}

inline void quantize_row(const Matrix& plain, const QuantizedRows& to, int64_t row) {
  const float* values = row_of(plain, row);
  const bool is_fp8 = to.codes.dtype == DType::fp8;
  float scale = to.fixed_scale;
  if (scale == 0) scale = to.scales[row] = symmetric_scale(largest_magnitude(values, plain.num_columns), is_fp8);
  encode(values, plain.num_columns, is_fp8 ? Codes::fp8 : Codes::int8, {scale},
         static_cast<uint8_t*>(to.codes.row(row)));
}

inline void quantize(const Context& context, const Matrix& plain, const QuantizedRows& to) {
  if (to.codes.data == nullptr) return;
  for_each_row(*context.pool, plain.num_rows, plain.num_columns, [&](int64_t row) { quantize_row(plain, to, row); });
}

inline void round_row(const Quantization& how, const float* values, int count, uint8_t* codes, float* scales,
                      int8_t* zero_points) {
  const int group_size = how.group_size == 0 ? count : how.group_size;
  for (int first = 0; first < count; first += group_size) {
    const int size = std::min(group_size, count - first);
    Floats above{};
    Floats below{};
    for (int i = 0; i < size; i += lanes) {
      const Floats some = load(values + first + i, size - i);
      above = larger(smaller(some, splat(infinity)), above);
      below = larger(-some, below);
    }
    const GroupScale group = nearest_scale(how, -largest_of(below), largest_of(above));
    encode(values + first, size, how.codes, group, codes + first);
    *scales++ = group.scale;
    *zero_points++ = static_cast<int8_t>(group.zero_point);
  }
}

}  // namespace
}  // namespace tessera::cpu
