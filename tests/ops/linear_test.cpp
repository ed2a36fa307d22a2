// `linear`, and the ways in which a weight gets its values.
#include <algorithm>
#include <functional>
#include <numbers>

#include "base/format.h"
#include "ops/harness.h"

namespace tessera::conformance {
namespace {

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
};

using WeightRow = std::function<std::vector<float>(int)>;

Expected dot(const float* in, const std::vector<float>& weights, double bias) {
  double sum = bias;
  double magnitude = std::abs(bias);
  for (size_t i = 0; i < weights.size(); ++i) {
    const double term = double{in[i]} * weights[i];
    sum += term;
    magnitude += std::abs(term);
  }
  return {sum, sum_error(std::ssize(weights)) * magnitude};
}

// Each activation is x times a factor in [0, 1], which may be as coarse as the activation type. No slope exceeds 1.13.
Expected activate(Expected in, Activation activation, DType dtype) {
  const double x = in.value;
  const double error = 1.13 * in.error + std::abs(x) * (roundoff(dtype) + 0x1p-22);
  switch (activation) {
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
std::vector<int> one_of_each_block(Random& random, int count, int block) {
  std::vector<int> indices;
  for (int first = 0; first < count; first += block) {
    indices.push_back(first + block < count ? first + random.below(block) : count - 1);
  }
  return indices;
}

void check_linear(Device& device, const LinearCase& c, const Weight& weight, const WeightRow& weight_row) {
  SCOPED_TRACE(format_text("{} rows, {} outputs, {} inputs, bias {}, activation {}, gated {}, fp32 out {}", c.num_rows,
                           c.num_outputs, c.num_inputs, c.bias, static_cast<int>(c.activation), c.gated, c.fp32_out));
  Random random(c.num_rows);
  const DType dtype = device.activation_dtype();
  const int width = c.gated ? c.num_outputs / 2 : c.num_outputs;
  const HostMatrix in = random_matrix(random, c.num_rows, c.num_inputs, c.deviation, dtype);
  const std::vector<float> bias = random.values(c.num_outputs, c.bias ? 1 : 0);
  const Linear op{.in = device.matrix(dtype, in),
                  .weight = weight,
                  .bias = c.bias ? device.array(bias) : nullptr,
                  .activation = c.activation,
                  .out = device.matrix(c.fp32_out ? DType::fp32 : dtype, c.num_rows, width)};
  device->linear(op);
  const HostMatrix out = device.read(op.out);
  ASSERT_TRUE(finite_rows(out, c.num_rows));
  for (const int column : one_of_each_block(random, width, c.block)) {
    const std::vector<float> first = weight_row(column);
    const std::vector<float> second = c.gated ? weight_row(width + column) : std::vector<float>{};
    for (const int row : one_of_each_block(random, c.num_rows, c.block)) {
      Expected expected = activate(dot(in[row], first, bias[column]), c.activation, dtype);
      if (c.gated) expected = multiply(expected, dot(in[row], second, bias[width + column]));
      ASSERT_TRUE(matches(out[row][column], expected.rounded_to(op.out.dtype), row, column));
    }
  }
  device->linear(op);
  ASSERT_TRUE(same_bits(device.read(op.out), out)) << "on the second run";
}

WeightRow rows_of(const HostMatrix& values) {
  return [&values](int row) { return std::vector(values[row], values[row] + values.num_columns); };
}

std::vector<float> rounded(std::vector<float> values, DType dtype) {
  std::vector<std::byte> narrow(values.size() * size_of(dtype));
  convert(values.data(), DType::fp32, narrow.data(), dtype, std::ssize(values));
  convert(narrow.data(), dtype, values.data(), DType::fp32, std::ssize(values));
  return values;
}

void check_packed(Device& device, LinearCase c, const std::vector<int>& row_counts) {
  Random random(c.num_outputs);
  const HostMatrix values =
      random_matrix(random, c.num_outputs, c.num_inputs, 1 / std::sqrt(c.num_inputs), device.dtype());
  const Weight weight = device.weight(values, c.gated);
  for (const int num_rows : row_counts) {
    c.num_rows = num_rows;
    if (!testing::Test::HasFailure()) check_linear(device, c, weight, rows_of(values));
  }
  device.release();
}

void check_randomized(Device& device, LinearCase c, const std::vector<int>& row_counts) {
  constexpr uint64_t seed = 0x1234'5678'9abc'def0;
  const float deviation = 1 / std::sqrt(c.num_inputs);
  const Weight weight = device.weight(c.num_outputs, c.num_inputs, c.gated);
  device->randomize(weight, seed, deviation);
  std::vector<std::vector<float>> known(c.num_outputs);
  const auto weight_row = [&](int row) {
    if (known[row].empty()) {
      for (int i = 0; i < c.num_inputs; ++i) known[row].push_back(random_weight(seed, row, i, deviation));
      known[row] = rounded(known[row], device.dtype());
    }
    return known[row];
  };
  for (const int num_rows : row_counts) {
    c.num_rows = num_rows;
    if (!testing::Test::HasFailure()) check_linear(device, c, weight, weight_row);
  }
  device.release();
}

std::vector<int> ragged_rows() { return {1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 128, 129, 200, 256, 257, 700, 2100}; }

// One from each range that is likely to have a kernel of its own.
std::vector<int> few_rows() { return {1, 9, 33, 100, 300}; }

TEST_P(Ops, LinearTakesAnyNumberOfRows) {
  check_packed(device(), {.num_outputs = 136, .num_inputs = 72}, ragged_rows());
}

TEST_P(Ops, LinearTakesTheSmallestShape) { check_packed(device(), {.num_outputs = 8, .num_inputs = 8}, few_rows()); }

TEST_P(Ops, LinearSpansManyBlocksOfInputsAndOutputs) {
  check_packed(device(), {.num_outputs = 328, .num_inputs = 584, .bias = true, .block = 5}, ragged_rows());
  check_packed(device(), {.num_outputs = 72, .num_inputs = 4104, .bias = true, .block = 3}, few_rows());
}

TEST_P(Ops, LinearWritesAnyNumberOfLogits) {
  for (const int num_outputs : {5, 1001}) {
    check_packed(device(), {.num_outputs = num_outputs, .num_inputs = 72, .fp32_out = true}, few_rows());
  }
  check_packed(device(), {.num_outputs = 131, .num_inputs = 1096, .bias = true, .fp32_out = true, .block = 2},
               few_rows());
}

TEST_P(Ops, LinearAppliesEachActivation) {
  for (const Activation activation : {Activation::silu, Activation::gelu_tanh, Activation::gelu_erf}) {
    // The wide inputs reach the tails, where a careless exponential overflows.
    for (const float deviation : {2.f, 60.f}) {
      check_packed(
          device(),
          {.num_outputs = 136, .num_inputs = 72, .bias = true, .activation = activation, .deviation = deviation},
          few_rows());
    }
  }
}

TEST_P(Ops, LinearGatesAnyNumberOfRows) {
  const LinearCase gated{
      .num_outputs = 2 * 200, .num_inputs = 136, .activation = Activation::silu, .gated = true, .block = 3};
  check_packed(device(), gated, ragged_rows());
}

TEST_P(Ops, LinearGatesWithBiasAndEachActivation) {
  for (const Activation activation :
       {Activation::none, Activation::silu, Activation::gelu_tanh, Activation::gelu_erf}) {
    check_packed(device(),
                 {.num_outputs = 2 * 72, .num_inputs = 72, .bias = true, .activation = activation, .gated = true},
                 few_rows());
  }
}

TEST_P(CpuOps, LinearTakesOddShapes) {
  check_packed(device(), {.num_outputs = 37, .num_inputs = 13, .bias = true}, few_rows());
  check_packed(device(), {.num_outputs = 2 * 19, .num_inputs = 1, .activation = Activation::silu, .gated = true},
               few_rows());
}

// Packs from an odd address with loose strides, in pieces that come out of order and straddle the gates' end.
void check_packing(Device& device, DType source_dtype, bool transposed, bool gated) {
  SCOPED_TRACE(format_text("from {}, transposed {}", name_of(source_dtype), transposed));
  constexpr int num_outputs = 208;
  constexpr int num_inputs = 72;
  Random random(1);
  HostMatrix values = random_matrix(random, num_outputs, num_inputs, 0.1f, source_dtype);
  const int64_t row_stride = transposed ? 1 : num_inputs + 3;
  const int64_t column_stride = transposed ? num_outputs + 5 : 1;
  std::vector<std::byte> source(1 + (num_outputs + 5) * (num_inputs + 3) * size_of(source_dtype));
  const auto at = [&](int row, int column) {
    return &source[1 + (row * row_stride + column * column_stride) * size_of(source_dtype)];
  };
  for (int row = 0; row < num_outputs; ++row) {
    for (int i = 0; i < num_inputs; ++i) convert(&values[row][i], DType::fp32, at(row, i), source_dtype, 1);
  }
  const Weight weight = device.weight(num_outputs, num_inputs, gated);
  for (const auto& [first, end] : {std::pair{131, 208}, {0, 1}, {38, 131}, {1, 38}}) {
    device->pack_rows(weight, first, {at(first, 0), source_dtype, end - first, row_stride, column_stride});
  }
  std::ranges::fill(source, std::byte{0xff});
  values.values = rounded(values.values, device.dtype());
  const Activation activation = gated ? Activation::silu : Activation::none;
  check_linear(
      device,
      {.num_rows = 9, .num_outputs = num_outputs, .num_inputs = num_inputs, .activation = activation, .gated = gated},
      weight, rows_of(values));
}

TEST_P(Ops, WeightsPackInPiecesFromAnyLayoutAndType) {
  for (const DType source_dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    for (const bool transposed : {false, true}) {
      for (const bool gated : {false, true}) check_packing(device(), source_dtype, transposed, gated);
    }
  }
}

TEST_P(Ops, RandomizedWeightsFollowTheirFormula) {
  check_randomized(device(), {.num_outputs = 1001, .num_inputs = 72, .fp32_out = true}, {3});
  check_randomized(device(), {.num_outputs = 2 * 72, .num_inputs = 136, .activation = Activation::silu, .gated = true},
                   {3});
}

TEST_P(GpuOps, LargeLinearProjectsQkv) {
  check_randomized(device(), {.num_outputs = 6144, .num_inputs = 4096, .block = 64}, {1, 16, 64, 128, 256, 700});
}

TEST_P(GpuOps, LargeLinearProjectsDown) {
  check_randomized(device(), {.num_outputs = 4096, .num_inputs = 14336, .block = 64}, {1, 32, 128, 257});
}

TEST_P(GpuOps, LargeLinearGates) {
  check_randomized(
      device(), {.num_outputs = 28672, .num_inputs = 4096, .activation = Activation::silu, .gated = true, .block = 64},
      {1, 64, 300});
}

TEST_P(GpuOps, LargeLinearMakesLogits) {
  check_randomized(device(), {.num_outputs = 50257, .num_inputs = 768, .fp32_out = true, .block = 64}, {1, 33, 200});
}

// 17 x 25 tiles of 128 x 256: more than three for each of an H100's 132 multiprocessors.
TEST_P(GpuOps, LargeLinearGivesEachBlockSeveralTiles) {
  check_randomized(device(), {.num_outputs = 6152, .num_inputs = 328, .bias = true, .block = 16}, {2100});
}

}  // namespace
}  // namespace tessera::conformance
