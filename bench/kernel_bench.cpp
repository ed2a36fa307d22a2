// Times the GPU's GEMM on random data, and prints a JSON line for each case.
//
//   kernel_bench gemm ROWS,... OUTPUTSxINPUTS[g],...    the planned instance; g marks a gated weight
//   kernel_bench sweep ROWS,... OUTPUTSxINPUTS[g],...   every instance and split that could win, to tune the planner
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "base/format.h"
#include "base/random.h"
#include "cuda/kernels.h"
#include "cuda/packed_weight.h"
#include "gpu_bench.h"

namespace tessera {
namespace {

constexpr int64_t beyond_l2_bytes = 400'000'000;

float to_bf16_and_back(float value) {
  uint16_t bits = 0;
  convert(&value, DType::fp32, &bits, DType::bf16, 1);
  convert(&bits, DType::bf16, &value, DType::fp32, 1);
  return value;
}

class Bench : GpuBench {
 public:
  void gemm(int32_t num_rows, Weight weight, bool sweep) {
    std::vector<Weight> copies;
    do {
      weight.data = allocate(cuda::packed_bytes(weight));
      backend_->randomize(weight, 1, 0.02f);
      copies.push_back(weight);
    } while (copies.size() < 64 && static_cast<int64_t>(copies.size()) * cuda::packed_bytes(weight) < beyond_l2_bytes);
    Linear op{.in = random_matrix(num_rows, weight.num_inputs),
              .activation = weight.gated ? Activation::silu : Activation::none,
              .out = random_matrix(num_rows, weight.num_outputs / (weight.gated ? 2 : 1))};

    const cuda::GemmShape shape{num_rows, cuda::num_packed_rows(weight), weight.num_inputs};
    const cuda::GemmPlan planned = cuda::plan_gemm(shape, queue_.chip());
    for (const cuda::GemmPlan plan : sweep ? contenders(shape) : std::vector{planned}) {
      cuda::check(cudaMemset(op.out.data, 0xff, num_rows * op.out.stride * 2), "poisoning the output");
      const double microseconds = time(std::max<size_t>(copies.size(), 8), sweep, [&](size_t call) {
        op.weight = copies[call % copies.size()];
        cuda::linear(queue_, op, plan);
      });
      print(format_text(R"({{"rows":{},"outputs":{},"inputs":{},"instance":{},"splits":{},"planned":{},"us":{:.2f},)"
                        R"("correct":{}}})",
                        num_rows, weight.num_outputs, weight.num_inputs, plan.instance, plan.num_splits,
                        plan.instance == planned.instance && plan.num_splits == planned.num_splits, microseconds,
                        matches_float64(op)));
    }
    buffers_.clear();
  }

 private:
  std::vector<cuda::GemmPlan> contenders(cuda::GemmShape shape) const {
    std::vector<cuda::GemmPlan> plans;
    for (int instance = 0; instance < static_cast<int>(cuda::gemm_instances.size()); ++instance) {
      const auto config = cuda::gemm_instances[instance];
      if (config.rows >= 2 * std::max(shape.num_rows, 16) || config.rows < std::min(shape.num_rows / 4, 128)) continue;
      const int num_tiles = ceil_div(shape.num_rows, config.rows) * ceil_div(shape.num_columns, config.columns);
      for (int splits = 1; splits * config.multicast <= tile::detail::max_gemm_splits; ++splits) {
        if (splits > 1 && (num_tiles * splits > queue_.num_sms() || splits * 128 > shape.depth)) break;
        plans.push_back({instance, splits});
      }
    }
    return plans;
  }

  std::vector<float> read_row(const Matrix& matrix, int32_t row) {
    std::vector<uint16_t> bits(matrix.num_columns);
    std::vector<float> values(matrix.num_columns);
    backend_->download(bits.data(), matrix.row(row), int64_t{2} * matrix.num_columns);
    convert(bits.data(), DType::bf16, values.data(), DType::fp32, matrix.num_columns);
    return values;
  }

  // Spot checks, so that a fast wrong kernel cannot win. The conformance suite is the thorough one.
  bool matches_float64(const Linear& op) {
    std::mt19937 random(2);
    for (int check = 0; check < 16; ++check) {
      const int32_t row = check == 0 ? op.in.num_rows - 1 : static_cast<int32_t>(random() % op.in.num_rows);
      const auto column = static_cast<int32_t>(random() % op.out.num_columns);
      const std::vector<float> in = read_row(op.in, row);
      const auto dot = [&](int32_t output) {
        double sum = 0;
        for (size_t k = 0; k < in.size(); ++k) sum += in[k] * to_bf16_and_back(random_weight(1, output, k, 0.02f));
        return sum;
      };
      double expected = dot(column);
      if (op.weight.gated) expected *= dot(op.out.num_columns + column) / (1 + std::exp(-expected));
      if (!(std::abs(read_row(op.out, row)[column] - expected) <= std::abs(expected) / 256 + 1e-3)) return false;
    }
    return true;
  }
};

void run(const std::vector<std::string>& words) {
  if (words.size() == 3 && (words[0] == "gemm" || words[0] == "sweep")) {
    Bench bench;
    for (const std::string& rows : split(words[1], ',')) {
      for (const std::string& shape : split(words[2], ',')) {
        const auto sizes = split(shape, 'x');
        const Weight weight{
            .num_outputs = std::stoi(sizes.at(0)), .num_inputs = std::stoi(sizes.at(1)), .gated = shape.ends_with('g')};
        bench.gemm(std::stoi(rows), weight, words[0] == "sweep");
      }
    }
  } else {
    fail("usage: kernel_bench gemm|sweep ROWS,... OUTPUTSxINPUTS[g],...");
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try { tessera::run({argv + 1, argv + argc}); } catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
