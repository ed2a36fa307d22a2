#include "ops/linear_check.h"

#include <algorithm>
#include <map>
#include <numbers>
#include <numeric>

#include "base/format.h"

namespace tessera::conformance {
namespace {

int num_experts_of(const LinearCase& c) { return std::max(static_cast<int>(c.expert_shares.size()), 1); }

std::string describe(const LinearCase& c) {
  const Quantization& how = c.quantization;
  constexpr const char* names[] = {"plain", "fp8", "int8", "int4"};
  return format_text(
      "{} rows, {} outputs, {} inputs; {} weights in groups of {}, zero points {}; {} inputs, fixed scale {}, order "
      "{}; "
      "bias {}, addend {}, activation {}, cap {}, gated {}, fp32 out {}, {}; {} experts",
      c.num_rows, c.num_outputs, c.num_inputs, names[static_cast<int>(how.codes)], how.group_size, how.zero_points,
      names[static_cast<int>(how.input)], c.fixed_input_scale, c.input_order, c.bias, c.addend,
      static_cast<int>(c.activation), c.soft_cap, c.gated, c.fp32_out, describe(c.copy), num_experts_of(c));
}

// With 16-bit inputs, the GPU rounds the scale and then the element to that type. For 4 bits in bf16 it
// rounds the zero point times the scale too.
float element_of(const Device& device, const Quantization& how, GroupScale group, uint8_t code) {
  const float number = how.codes == Codes::fp8 ? decode_fp8(code) : static_cast<int8_t>(code) - group.zero_point;
  const bool is_fp8 = how.codes == Codes::fp8, scales_sums = is_fp8 && how.group_size == 0;
  if (!device.is_gpu() || device->input_codes(how) != InputCodes::none || scales_sums) return number * group.scale;
  // The scale of an FP8 group is first brought into the range of fp16.
  if (is_fp8) return rounded(number * rounded(group.scale * 256, device.dtype()) / 256, device.dtype());
  const float scale = rounded(group.scale, device.dtype());
  if (how.codes != Codes::int4 || device.dtype() != DType::bf16) return rounded(number * scale, device.dtype());
  const float zero = rounded(static_cast<float>(group.zero_point) * scale, DType::bf16);
  return rounded(static_cast<float>(code) * scale - zero, DType::bf16);
}

// A row of inputs in the weight's order, as the back end multiplies them. With weight-only quantization in a 16-bit
// model, the CPU first rounds each block of 32 to 8 bits; an input halfway between two codes may go either way.
std::vector<Expected> multiplied_inputs(const Device& device, const Quantization& how, const float* row,
                                        const std::vector<int32_t>& order) {
  std::vector<Expected> inputs(order.size());
  const bool in_bf16 = how.codes == Codes::none && device.multiplies_pairs();
  for (size_t i = 0; i < order.size(); ++i)
    inputs[i].value = in_bf16 ? rounded(row[order[i]], DType::bf16) : row[order[i]];
  const bool is_weight_only = how.codes != Codes::none && how.input == InputCodes::none;
  if (device.is_gpu() || !is_weight_only || device.dtype() == DType::fp32) return inputs;
  for (size_t first = 0; first < inputs.size(); first += 32) {
    const auto block = std::span(inputs).subspan(first, std::min<size_t>(32, inputs.size() - first));
    double scale = 0;
    for (const Expected& input : block) scale = std::max(scale, std::abs(input.value) / 127);
    for (Expected& input : block) {
      const double code = scale == 0 ? 0 : input.value / scale;
      input = {std::rint(code) * scale, std::abs(code - std::rint(code)) > 0.4999 ? scale : 0};
    }
  }
  return inputs;
}

// Tensor cores cut each FP8 product, and the running sum at every 32nd, to 14 bits of the largest of them. The
// products' cuts have either sign, and are allowed five deviations; the sum's all shrink it. A sum may start anywhere.
Expected dot(const std::vector<Expected>& in, const std::vector<float>& weights, bool fp8_cores) {
  Expected sum;
  double magnitude = 0, lowest = 0, highest = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const double term = in[i].value * weights[i];
    sum.value += term;
    sum.error += in[i].error * std::abs(weights[i]);
    magnitude += std::abs(term);
    lowest = std::min(lowest, sum.value);
    highest = std::max(highest, sum.value);
  }
  const auto count = static_cast<double>(weights.size());
  sum.error += sum_error(std::ssize(weights)) * magnitude;
  if (fp8_cores) sum.error += (3 * std::sqrt(count) + count / 32) * 0x1p-13 * (highest - lowest);
  return sum;
}

// Each activation is x times a factor in [0, 1], which may be as coarse as the activation type. No slope exceeds 1.13.
Expected activate(Expected in, const LinearCase& c, DType dtype) {
  const double x = in.value;
  const double error = 1.13 * in.error + std::abs(x) * (roundoff(dtype) + 0x1p-22);
  if (c.soft_cap != 0) return {c.soft_cap * std::tanh(x / c.soft_cap), error};
  switch (c.activation) {
    case Activation::none:
      break;
    case Activation::silu:
      return {x / (1 + std::exp(-x)), error};
    case Activation::gelu_tanh:
      return {x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))), error};
    case Activation::gelu_erf:
      return {x / 2 * std::erfc(-x / std::numbers::sqrt2), error};
  }
  return in;
}

Expected multiply(Expected a, Expected b) {
  return {a.value * b.value, a.error * (std::abs(b.value) + b.error) + b.error * std::abs(a.value)};
}

// One index from each block, the last index among them.
std::vector<int> one_of_each_block(Random& random, int begin, int end, int block) {
  std::vector<int> indices;
  for (int first = begin; first < end; first += block) {
    indices.push_back(first + block < end ? first + random.below(block) : end - 1);
  }
  return indices;
}

std::vector<int32_t> expert_offsets(const LinearCase& c) {
  if (c.expert_shares.empty()) return {0, c.num_rows};
  std::vector<int32_t> offsets{0};
  std::partial_sum(c.expert_shares.begin(), c.expert_shares.end(), std::back_inserter(offsets));
  const int total = offsets.back();
  for (int32_t& offset : offsets) offset = offset * (c.num_rows - c.num_rows / 8) / total;
  return offsets;
}

// Gives `op` its inputs, with poison past the rows in use, and returns their values.
HostMatrix make_inputs(Device& device, const LinearCase& c, int num_used, Random& random, Linear& op) {
  const DType dtype = device.activation_dtype();
  const InputCodes kind = device->input_codes(c.quantization);
  const auto with_unused_rows = [&](DType type, const HostMatrix& values) {
    const Matrix all = device.matrix(type, c.num_rows, c.num_inputs);
    device.write(all, values);
    return all;
  };
  if (kind == InputCodes::none) {
    HostMatrix in = random_matrix(random, num_used, c.num_inputs, c.deviation, dtype);
    op.in = with_unused_rows(dtype, in);
    return in;
  }
  const DType code_type = kind == InputCodes::fp8 ? DType::fp8 : DType::int8;
  const float spread = kind == InputCodes::fp8 ? 260 : 75;  // reaches every code
  HostMatrix in = random_matrix(random, num_used, c.num_inputs, spread, DType::fp32);
  for (float& code : in.values) code = rounded(code, code_type);
  op.in = device.matrix(dtype, c.num_rows, c.num_inputs);
  op.quantized_in = {.codes = with_unused_rows(code_type, in),
                     .scales = reinterpret_cast<float*>(device.allocate(c.num_rows * sizeof(float))),
                     .fixed_scale = c.fixed_input_scale ? c.deviation / spread : 0};
  std::vector<float> scales(num_used, c.deviation / spread);
  if (!c.fixed_input_scale) {
    for (float& scale : scales) scale *= 1 + random.value(0.3f, DType::fp32);
    device.write(op.quantized_in.scales, scales);
  }
  for (int row = 0; row < num_used; ++row) {
    for (int i = 0; i < c.num_inputs; ++i) in[row][i] *= scales[row];
  }
  return in;
}

void check_row_counts(Device& device, LinearCase c, const std::vector<int>& row_counts, const Weight& weight,
                      const WeightRow& make_row) {
  std::map<int, std::vector<float>> known;
  const auto weight_row = [&](int row) {
    if (!known.contains(row)) known[row] = make_row(row);
    return known[row];
  };
  for (const int num_rows : row_counts) {
    c.num_rows = num_rows;
    if (!testing::Test::HasFailure()) check_linear(device, c, weight, weight_row);
  }
  device.release();
}

// Every code and zero point turns up, and no two groups share a scale. The rows go in three pieces, out of order.
void check_codes(Device& device, const LinearCase& c, const std::vector<int>& row_counts) {
  Random random(c.num_outputs);
  const Quantization& how = c.quantization;
  const bool is_int4 = how.codes == Codes::int4;
  const int num_rows = num_experts_of(c) * c.num_outputs;
  const int64_t num_groups = how.num_groups(c.num_inputs);
  const auto random_code = [&] { return static_cast<uint8_t>(random.below(is_int4 ? 16 : 256)); };
  std::vector<uint8_t> codes(int64_t{num_rows} * c.num_inputs);
  for (uint8_t& code : codes)
    code = how.codes == Codes::fp8 ? encode_fp8(random.value(260, DType::fp32)) : random_code();
  const float spread = how.codes == Codes::fp8 ? 260 : is_int4 ? 5 : 75;
  std::vector<float> scales = random.values(num_rows * num_groups, 0.3f);
  for (float& scale : scales) scale = (1 + scale) / spread / std::sqrt(static_cast<float>(c.num_inputs));
  std::vector<int8_t> zero_points(scales.size(), is_int4 ? 8 : 0);
  if (how.zero_points) std::ranges::generate(zero_points, random_code);

  const Weight weight = weight_for(device, c);
  for (const auto& [first, end] : {std::pair{num_rows / 3, num_rows}, {0, 1}, {1, num_rows / 3}}) {
    device->pack_codes(weight, first,
                       {&codes[int64_t{first} * c.num_inputs], &scales[first * num_groups],
                        how.zero_points ? &zero_points[first * num_groups] : nullptr, end - first});
  }
  check_row_counts(device, c, row_counts, weight, [&](int64_t row) {
    std::vector<float> elements(c.num_inputs);
    for (int i = 0; i < c.num_inputs; ++i) {
      const int64_t group = row * num_groups + (how.group_size == 0 ? 0 : i / how.group_size);
      elements[i] = element_of(device, how, {scales[group], zero_points[group]}, codes[row * c.num_inputs + i]);
    }
    return elements;
  });
}

}  // namespace

void check_linear(Device& device, const LinearCase& c, const Weight& weight, const WeightRow& weight_row) {
  SCOPED_TRACE(describe(c));
  Random random(c.num_rows);
  const DType dtype = device.activation_dtype();
  const int width = c.gated ? c.num_outputs / 2 : c.num_outputs;
  const std::vector<int32_t> offsets = expert_offsets(c);
  const std::vector<float> bias = random.values(c.num_outputs, c.bias ? 1 : 0);
  const HostMatrix addend = random_matrix(random, c.addend ? c.num_rows : 0, c.num_outputs, 1, dtype);
  std::vector<int32_t> order = random.permutation(c.num_inputs);
  if (!c.input_order) std::iota(order.begin(), order.end(), 0);
  Linear op{.weight = weight,
            .bias = c.bias ? device.array(bias) : nullptr,
            .activation = c.activation,
            .out = device.matrix(c.fp32_out ? DType::fp32 : dtype, c.num_rows, width),
            .quantized = device.quantized(c.copy, c.num_rows, width),
            .addend = c.addend ? device.matrix(dtype, addend) : Matrix{},
            .input_order = c.input_order ? device.array(order) : nullptr,
            .soft_cap = c.soft_cap,
            .expert_offsets = c.expert_shares.empty() ? nullptr : device.array(offsets)};
  const HostMatrix in = make_inputs(device, c, offsets.back(), random, op);
  device->linear(op);
  const Result result(device, op.out, op.quantized, offsets.back());

  const bool fp8_cores = device.is_gpu() && device->input_codes(c.quantization) == InputCodes::fp8;
  std::vector<std::vector<Expected>> inputs(c.num_rows);
  const auto sum = [&](int row, int output, const std::vector<float>& weights) {
    if (inputs[row].empty()) inputs[row] = multiplied_inputs(device, c.quantization, in[row], order);
    const Expected product = dot(inputs[row], weights, fp8_cores);
    const double added = c.addend ? addend[row][output] : 0;
    return Expected{product.value + bias[output] + added,
                    product.error + sum_error(2) * (std::abs(bias[output]) + std::abs(added))};
  };
  for (int expert = 0; expert < weight.num_experts; ++expert) {
    if (offsets[expert] == offsets[expert + 1]) continue;
    for (const int column : one_of_each_block(random, 0, width, c.block)) {
      const int first_output = expert * c.num_outputs + column;
      const std::vector<float> first = weight_row(first_output);
      const std::vector<float> second = c.gated ? weight_row(first_output + width) : std::vector<float>{};
      for (const int row : one_of_each_block(random, offsets[expert], offsets[expert + 1], c.block)) {
        Expected expected = activate(sum(row, column, first), c, dtype);
        if (c.gated) expected = multiply(expected, sum(row, width + column, second));
        ASSERT_TRUE(result.matches(expected, row, column));
      }
    }
  }
  device->linear(op);
  ASSERT_TRUE(Result(device, op.out, op.quantized, offsets.back()).same_bits(result)) << "on the second run";
}

bool is_refused(Device& device, const Quantization& how) {
  if (!device.is_gpu() || device.dtype() != DType::fp32 || how.codes == Codes::none) return false;
  EXPECT_THROW(weight_for(device, {.num_outputs = 8, .num_inputs = 8, .quantization = how}), Error);
  return true;
}

Weight weight_for(Device& device, const LinearCase& c) {
  Weight weight{nullptr, device.dtype(), c.num_outputs, c.num_inputs, c.gated, c.quantization, num_experts_of(c)};
  weight.data = device.allocate(device->weight_bytes(weight));
  return weight;
}

std::vector<float> stored_row(const Device& device, const Weight& weight, std::vector<float> values) {
  const Quantization& how = weight.quantization;
  if (how.codes == Codes::none) {
    for (float& value : values) value = rounded(value, weight.dtype);
    return values;
  }
  const size_t size = how.group_size == 0 ? values.size() : how.group_size;
  for (size_t first = 0; first < values.size(); first += size) {
    const auto part = std::span(values).subspan(first, std::min(size, values.size() - first));
    const auto [low, high] = std::ranges::minmax(part);
    const GroupScale group = nearest_scale(how, std::min(low, 0.f), std::max(high, 0.f));
    for (float& value : part) value = element_of(device, how, group, nearest_code(how.codes, group, value));
  }
  return values;
}

void check_packed(Device& device, const LinearCase& c, const std::vector<int>& row_counts) {
  if (is_refused(device, c.quantization)) return;
  if (c.quantization.codes != Codes::none) return check_codes(device, c, row_counts);
  Random random(c.num_outputs);
  const HostMatrix values = random_matrix(random, num_experts_of(c) * c.num_outputs, c.num_inputs,
                                          1 / std::sqrt(c.num_inputs), device.dtype());
  const Weight weight = weight_for(device, c);
  device->pack_rows(weight, 0, {values[0], DType::fp32, values.num_rows, values.num_columns});
  check_row_counts(device, c, row_counts, weight,
                   [&](int row) { return std::vector(values[row], values[row] + c.num_inputs); });
}

void check_randomized(Device& device, const LinearCase& c, const std::vector<int>& row_counts) {
  if (is_refused(device, c.quantization)) return;
  constexpr uint64_t seed = 0x1234'5678'9abc'def0;
  const float deviation = 1 / std::sqrt(c.num_inputs);
  const Weight weight = weight_for(device, c);
  device->randomize(weight, seed, deviation);
  check_row_counts(device, c, row_counts, weight, [&](int row) {
    std::vector<float> values(c.num_inputs);
    for (int i = 0; i < c.num_inputs; ++i) values[i] = random_weight(seed, row, i, deviation);
    return stored_row(device, weight, std::move(values));
  });
}

}  // namespace tessera::conformance
