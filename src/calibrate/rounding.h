// Turns a weight into codes: to the nearest, with clipped ranges, or with GPTQ's feedback of errors.
#pragma once

#include <cstdint>
#include <vector>

#include "calibrate/algebra.h"
#include "ops/quantization.h"

namespace tessera {

struct RoundedWeight {
  std::vector<GroupScale> groups;  // [rows][groups]
  std::vector<uint8_t> codes;      // [rows][inputs]
};

// The nearest positive number of that type.
float storable_scale(float scale, DType dtype);

// Round-to-nearest's scales, as `dtype` holds them. Given the inputs' products, each group's range is narrowed to
// whatever changes the output least.
std::vector<GroupScale> choose_scales(Algebra& algebra, const Quantization& how, DType dtype, const HostMatrix& values,
                                      const HostMatrix* products = nullptr);

RoundedWeight round_to_nearest(Algebra& algebra, const Quantization& how, const HostMatrix& values,
                               std::vector<GroupScale> groups);

// GPTQ, taking the most active inputs first. The scales are fixed beforehand, so groups stay consecutive. `values`
// become what their codes stand for.
RoundedWeight round_with_feedback(Algebra& algebra, const Quantization& how, HostMatrix& values,
                                  std::vector<GroupScale> groups, const HostMatrix& products);

// Replaces each value of a row with the error that rounding it to the nearest integer code would leave.
void keep_rounding_errors(const Quantization& how, float* row, int32_t num_inputs);

}  // namespace tessera
