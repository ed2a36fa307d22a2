// What quantized weights and activations mean, and the rounding that both back ends share.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/fp8.h"
#include "base/matrix.h"
#include "base/portable.h"

namespace tessera {

// What stands for each element of a weight: element = (code - zero point) * scale. FP8 codes have no zero point; int8
// codes are signed, and int4 codes run from 0 to 15.
enum class Codes : uint8_t { none, fp8, int8, int4 };

// How the activations that multiply a weight are rounded first.
enum class InputCodes : uint8_t { none, fp8, int8 };

// The combinations are these. A row's last group may be short.
//
//   mode    codes  input  group_size              zero points
//   fp8     fp8    fp8    0 or a multiple of 128  no
//   int8    int8   int8   0                       no
//   w8a16   int8   none   0 or a multiple of 32   optional
//   w4a16   int4   none   0 or a multiple of 32   optional
//   w4a8    int4   fp8    0 or a multiple of 32   optional; the GPU needs multiples of 128
struct Quantization {
  Codes codes = Codes::none;
  InputCodes input = InputCodes::none;
  bool zero_points = false;  // without them, the zero point is 0 for int8 and 8 for int4
  int32_t group_size = 0;    // consecutive inputs of a row that share a scale; 0 is the whole row

  bool operator==(const Quantization&) const = default;

  TESSERA_HOST_DEVICE constexpr int32_t num_groups(int32_t num_inputs) const {
    return group_size == 0 ? 1 : ceil_div(num_inputs, group_size);
  }
};

// Quantized rows in host memory of any alignment, with a byte for each code and no gaps.
struct HostCodes {
  const uint8_t* codes = nullptr;       // [num_rows][num_inputs]
  const float* scales = nullptr;        // [num_rows][num_groups]
  const int8_t* zero_points = nullptr;  // [num_rows][num_groups], if the weight has them
  int32_t num_rows = 0;
};

// The 8-bit copy of some activations, for a weight that takes `InputCodes`: element = code * the scale of its row.
struct QuantizedRows {
  Matrix codes;             // fp8 or int8; without data, no copy is made
  float* scales = nullptr;  // [codes.num_rows]; unused with a fixed scale
  float fixed_scale = 0;    // of every row; 0 gives each row its own symmetric_scale()
  bool keep_plain = false;  // something also reads the activations themselves; if not, they may be left unwritten
};

// The scale that takes the largest magnitude of a row or group to the largest code. It is never 0.
TESSERA_HOST_DEVICE constexpr float symmetric_scale(float largest, bool is_fp8) {
  return largest > 0x1p-100f ? largest / (is_fp8 ? max_fp8 : 127) : 1;
}

struct GroupScale {
  float scale = 1;
  int32_t zero_point = 0;
};

// Of some elements and 0. A NaN counts as an infinity.
struct ValueRange {
  float low = 0;
  float high = 0;

  TESSERA_HOST_DEVICE void include(float value) {
    if (value < low) low = value;
    if (!(value <= high)) high = value < INFINITY ? value : INFINITY;
  }
};

// Round-to-nearest's choice for a group of a weight with that range. No code stands for an infinity, so the scale
// carries it on to the logits, where it is reported.
TESSERA_HOST_DEVICE inline GroupScale nearest_scale(const Quantization& how, float low, float high) {
  if (high - low == INFINITY) return {INFINITY, 0};
  const float largest = fmaxf(-low, high);
  if (how.codes == Codes::fp8 || (how.codes == Codes::int8 && !how.zero_points)) {
    return {symmetric_scale(largest, how.codes == Codes::fp8), 0};
  }
  if (!(largest > 0x1p-100f)) return {1, how.codes == Codes::int4 ? 8 : 0};
  if (!how.zero_points) return {largest / 7.5f, 8};
  const float scale = (high - low) / (how.codes == Codes::int4 ? 15 : 255);
  return {scale, static_cast<int32_t>(rintf(-low / scale)) - (how.codes == Codes::int4 ? 0 : 128)};
}

TESSERA_HOST_DEVICE inline uint8_t nearest_code(Codes codes, GroupScale group, float value) {
  if (codes == Codes::fp8) return encode_fp8(value / group.scale);
  const float code = rintf(value / group.scale) + static_cast<float>(group.zero_point);
  const float clamped = codes == Codes::int4 ? fminf(fmaxf(code, 0), 15) : fminf(fmaxf(code, -128), 127);
  return static_cast<uint8_t>(static_cast<int32_t>(clamped));
}

}  // namespace tessera
