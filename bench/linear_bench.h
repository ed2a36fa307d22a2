// Times the engine's GEMM on random data, and checks it. kernel_bench and tile-profile share it.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "base/format.h"
#include "base/random.h"
#include "cuda/kernels.h"
#include "cuda/packed_weight.h"
#include "cuda/quantize.h"
#include "gpu_bench.h"

namespace tessera {

inline constexpr int64_t beyond_l2_bytes = 400'000'000;

inline float to_bf16_and_back(float value) {
  uint16_t bits = 0;
  convert(&value, DType::fp32, &bits, DType::bf16, 1);
  convert(&bits, DType::bf16, &value, DType::fp32, 1);
  return value;
}

inline Quantization quantization_of(const std::string& mode) {
  const std::map<std::string, Quantization> modes{{"bf16", {}},
                                                  {"fp8", {Codes::fp8, InputCodes::fp8}},
                                                  {"fp8-blocks", {Codes::fp8, InputCodes::fp8, false, 128}},
                                                  {"int8", {Codes::int8, InputCodes::int8}},
                                                  {"w8a16", {Codes::int8}},
                                                  {"w4a16", {Codes::int4, InputCodes::none, true, 128}},
                                                  {"w4a8", {Codes::int4, InputCodes::fp8, true, 128}}};
  if (!modes.contains(mode)) fail("there is no mode {:?}", mode);
  return modes.at(mode);
}

// One row of a seeded weight, as the GEMM should see it.
inline std::vector<float> weight_row(const Weight& weight, int32_t output) {
  const Quantization& how = weight.quantization;
  std::vector<float> row(weight.num_inputs);
  for (int32_t k = 0; k < weight.num_inputs; ++k) row[k] = random_weight(1, output, k, 0.02f);
  const int32_t size = how.group_size == 0 ? weight.num_inputs : how.group_size;
  for (int32_t first = 0; first < weight.num_inputs && how.codes != Codes::none; first += size) {
    const std::span group = std::span(row).subspan(first, std::min(size, weight.num_inputs - first));
    const auto [low, high] = std::ranges::minmax(group);
    const GroupScale nearest = nearest_scale(how, std::min(low, 0.f), std::max(high, 0.f));
    const float scale = how.input == InputCodes::none ? to_bf16_and_back(nearest.scale) : nearest.scale;
    for (float& value : group) {
      const uint8_t code = nearest_code(how.codes, nearest, value);
      const float zero = scale * nearest.zero_point;
      value = scale * (how.codes == Codes::fp8 ? decode_fp8(code) : static_cast<int8_t>(code)) -
              (how.input == InputCodes::none ? to_bf16_and_back(zero) : zero);
    }
  }
  if (how.input == InputCodes::none) std::ranges::transform(row, row.begin(), to_bf16_and_back);
  return row;
}

struct LinearTiming {
  int32_t num_rows = 0;
  cuda::GemmPlan plan;
  bool planned = false;  // the engine's own choice
  double microseconds = 0;
  bool correct = false;
};

class LinearBench : GpuBench {
 public:
  using GpuBench::print;

  const cuda::Chip& chip() const { return queue_.chip(); }

  // Reports the planned instance or, in a sweep, every instance and split that could win.
  template <class Report>
  void gemm(const std::vector<int32_t>& row_counts, Weight weight, bool sweep, Report report) {
    const int64_t bytes = backend_->weight_bytes(weight);
    std::vector<void*> copies{weight.data = allocate(bytes)};
    backend_->randomize(weight, 1, 0.02f);
    while (copies.size() < 64 && std::ssize(copies) * bytes < beyond_l2_bytes) {
      backend_->copy(copies.emplace_back(allocate(bytes)), weight.data, bytes);
    }

    for (const int32_t num_rows : row_counts) {
      Linear op = make_linear(num_rows, weight);
      const cuda::GemmPlan planned = cuda::plan_gemm(num_rows, cuda::blocks_of(weight), queue_.chip());
      for (const cuda::GemmPlan plan : sweep ? contenders(num_rows, cuda::blocks_of(weight)) : std::vector{planned}) {
        cuda::check(cudaMemset(op.out.data, 0xff, num_rows * op.out.stride * 2), "poisoning the output");
        // Short calls are many, so that starting the graph counts for little.
        const double microseconds =
            time(num_rows <= 256 && !sweep ? 64 : std::max<size_t>(copies.size(), 8), sweep, [&](size_t call) {
              op.weight.data = copies[call % copies.size()];
              cuda::linear(queue_, op, plan);
            });
        report(LinearTiming{num_rows, plan, plan.instance == planned.instance && plan.num_splits == planned.num_splits,
                            microseconds, matches_float64(op)});
      }
    }
    buffers_.clear();
  }

 private:
  Linear make_linear(int32_t num_rows, const Weight& weight) {
    Linear op{.in = random_matrix(num_rows, weight.num_inputs),
              .weight = weight,
              .activation = weight.gated ? Activation::silu : Activation::none,
              .out = random_matrix(num_rows, weight.num_outputs / (weight.gated ? 2 : 1))};
    if (weight.quantization.input != InputCodes::none) {
      op.quantized_in = {op.in, static_cast<float*>(allocate(num_rows * sizeof(float)))};
      op.quantized_in.codes.dtype = weight.quantization.input == InputCodes::fp8 ? DType::fp8 : DType::int8;
      op.quantized_in.codes.data = allocate(num_rows * op.in.stride);
      cuda::quantize_rows(queue_, op.in, op.quantized_in);
    }
    return op;
  }

  std::vector<cuda::GemmPlan> contenders(int32_t num_rows, const cuda::BlockedWeight& weight) const {
    std::vector<cuda::GemmPlan> plans;
    for (int instance = 0; instance < static_cast<int>(cuda::gemm_instances.size()); ++instance) {
      const auto config = cuda::gemm_instances[instance];
      if (!cuda::is_compiled(weight.format.kind, config)) continue;
      if (config.rows >= 2 * std::max(num_rows, 16) || config.rows < std::min(num_rows / 4, 128)) continue;
      const int num_tiles = ceil_div(num_rows, config.rows) * ceil_div(weight.num_bands * 64, config.columns);
      for (int splits = 1; splits <= (config.multicast > 1 ? 1 : tile::detail::max_gemm_splits); ++splits) {
        if (splits > 1 && (num_tiles > queue_.chip().max_clusters[splits] || 2 * splits > weight.num_steps)) break;
        plans.push_back({instance, splits});
      }
    }
    return plans;
  }

  std::vector<float> read_row(const Matrix& matrix, int32_t row) {
    std::vector<std::byte> bytes(matrix.num_columns * size_of(matrix.dtype));
    std::vector<float> values(matrix.num_columns);
    backend_->download(bytes.data(), matrix.row(row), std::ssize(bytes));
    convert(bytes.data(), matrix.dtype, values.data(), DType::fp32, matrix.num_columns);
    return values;
  }

  // Spot checks, so that a fast wrong kernel cannot win. The conformance suite is the thorough one.
  bool matches_float64(const Linear& op) {
    const QuantizedRows& quantized = op.quantized_in;
    std::mt19937 random(2);
    for (int check = 0; check < 8; ++check) {
      const int32_t row = check == 0 ? op.in.num_rows - 1 : static_cast<int32_t>(random() % op.in.num_rows);
      const auto column = static_cast<int32_t>(random() % op.out.num_columns);
      const std::vector<float> in = read_row(quantized.scales != nullptr ? quantized.codes : op.in, row);
      float in_scale = 1;
      if (quantized.scales != nullptr) backend_->download(&in_scale, quantized.scales + row, sizeof in_scale);
      const auto dot = [&](int32_t output) {
        return in_scale * std::inner_product(in.begin(), in.end(), weight_row(op.weight, output).begin(), 0.0);
      };
      // Each FP8 product is cut to 14 bits of a sum about 0.02 * sqrt(depth) large, and those errors add at random.
      double slack = op.weight.quantization.input == InputCodes::fp8 ? 4 * 0.02 * op.weight.num_inputs * 0x1p-14 : 1e-3;
      double expected = dot(column);
      if (op.weight.gated) {
        const double value = dot(op.out.num_columns + column);
        slack *= 1 + std::abs(expected) + std::abs(value);
        expected *= value / (1 + std::exp(-expected));
      }
      if (!(std::abs(read_row(op.out, row)[column] - expected) <= std::abs(expected) / 256 + slack)) return false;
    }
    return true;
  }
};

}  // namespace tessera
