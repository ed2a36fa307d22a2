// Runs one `linear` and compares it with float64, for weights of every kind.
#pragma once

#include <functional>
#include <vector>

#include "ops/harness.h"

namespace tessera::conformance {

struct LinearCase {
  int num_rows = 0;
  int num_outputs = 0;
  int num_inputs = 0;
  bool bias = false;
  Activation activation = Activation::none;
  bool gated = false;
  bool fp32_out = false;
  float deviation = 1;  // of the input, and about that of the products
  int block = 1;        // one entry of each block x block piece of the output is compared
  Quantization quantization;
  bool fixed_input_scale = false;
  bool addend = false;
  bool input_order = false;
  float soft_cap = 0;
  CopySpec copy;
  std::vector<int> expert_shares;  // of the rows, but for a few unused ones; empty without experts
};

// The elements of a row as the back end multiplies by them.
using WeightRow = std::function<std::vector<float>(int)>;

void check_linear(Device& device, const LinearCase& c, const Weight& weight, const WeightRow& weight_row);

// The GPU has no quantized weights in fp32. Where this is true, it has also checked that the back end says so.
bool is_refused(Device& device, const Quantization& how);

// Allocated, but not yet packed.
Weight weight_for(Device& device, const LinearCase& c);

// What a row of these values becomes in the weight: rounded to its type, or to its nearest codes.
std::vector<float> stored_row(const Device& device, const Weight& weight, std::vector<float> values);

// These check each number of rows against one weight, and free the device's memory. The weight comes from plain rows
// or, if it is quantized, from codes; or else from `randomize`.
void check_packed(Device& device, const LinearCase& c, const std::vector<int>& row_counts);
void check_randomized(Device& device, const LinearCase& c, const std::vector<int>& row_counts);

}  // namespace tessera::conformance
