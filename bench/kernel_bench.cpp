// Times single GPU kernels on random data, and prints a JSON line for each case.
//
//   kernel_bench gemm ROWS,... OUTPUTSxINPUTS[g],...    the planned instance; g marks a gated weight
//   kernel_bench sweep ROWS,... OUTPUTSxINPUTS[g],...   every instance and split that could win, to tune the planner
//   kernel_bench attention BATCHxQUERIESxKEYS,...       Llama 3.1 8B's heads
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <sstream>
#include <vector>

#include "base/format.h"
#include "base/random.h"
#include "cuda/cuda_backend.h"
#include "cuda/kernels.h"
#include "cuda/packed_weight.h"

namespace tessera {
namespace {

constexpr int64_t beyond_l2_bytes = 400'000'000;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

float to_bf16_and_back(float value) {
  uint16_t bits = 0;
  convert(&value, DType::fp32, &bits, DType::bf16, 1);
  convert(&bits, DType::bf16, &value, DType::fp32, 1);
  return value;
}

class Bench {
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

  void attention(int32_t num_slices, int32_t num_queries, int32_t num_keys) {
    constexpr Heads heads{32, 8, 128};
    constexpr int32_t page_size = 64;
    const int32_t num_tokens = num_slices * num_queries, pages_each = ceil_div(num_keys, page_size);
    const Workload workload{DType::bf16, heads, 4096, page_size, {num_tokens, num_slices, num_keys}};
    Workspace scratch(allocate(backend_->scratch_bytes(workload)));
    const auto work = cuda::AttentionWork::carve(scratch, workload, queue_.num_sms());

    std::vector<Slice> slices(num_slices);
    for (int32_t i = 0; i < num_slices; ++i) {
      slices[i] = {i, i * num_queries, num_queries, num_keys - num_queries, i * pages_each};
    }
    std::vector<int32_t> pages(static_cast<size_t>(num_slices) * pages_each), zeros(num_tokens);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937(1));
    const Batch batch{.num_tokens = num_tokens,
                      .num_slices = num_slices,
                      .page_size = page_size,
                      .single_tokens = num_queries == 1,
                      .slices = on_device(slices),
                      .tokens = on_device(zeros),
                      .pages = on_device(pages),
                      .positions = on_device(zeros),
                      .slots = on_device(zeros)};
    Attention op{.qkv = random_matrix(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size),
                 .heads = heads,
                 .scale = 1 / std::sqrt(float{heads.size}),
                 .batch = batch,
                 .out = random_matrix(num_tokens, heads.num_query * heads.size)};
    std::vector<KvLayer> layers(8);
    for (KvLayer& layer : layers) {
      layer.num_pages = static_cast<int32_t>(pages.size());
      layer.data = random_matrix(layer.num_pages * page_size, 2 * heads.num_kv * heads.size).data;
    }
    cuda::check(cudaDeviceSynchronize(), "setting up");
    cuda::prepare(queue_, batch, work);
    const double microseconds = time(layers.size(), false, [&](size_t call) {
      op.cache = layers[call];
      cuda::attention(queue_, op, work);
    });
    print(format_text(R"({{"batch":{},"queries":{},"keys":{},"us":{:.2f}}})", num_slices, num_queries, num_keys,
                      microseconds));
    buffers_.clear();
  }

 private:
  static void print(const std::string& line) { std::puts(line.c_str()), std::fflush(stdout); }

  void* allocate(int64_t bytes) { return buffers_.emplace_back(backend_->allocate(bytes)).get(); }

  template <class T>
  T* on_device(const std::vector<T>& values) {
    void* data = allocate(values.size() * sizeof(T));
    backend_->upload(data, values.data(), values.size() * sizeof(T));
    return static_cast<T*>(data);
  }

  // A packed weight is as random as any other order of the same numbers.
  Matrix random_matrix(int32_t num_rows, int32_t num_columns) {
    Weight filler{.num_outputs = round_up(num_rows, 64), .num_inputs = round_up(num_columns, 64)};
    filler.data = allocate(cuda::packed_bytes(filler));
    backend_->randomize(filler, buffers_.size(), 1);
    cuda::check(cudaDeviceSynchronize(), "setting up");
    return {filler.data, DType::bf16, num_rows, num_columns, filler.num_inputs};
  }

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

  // The median over replays of one graph of calls, for each call. Chained calls overlap as they do in a model, which
  // is what tuning should see; the libraries' calls do not, so neither do those that are compared with them.
  template <class Call>
  double time(size_t num_calls, bool chained, Call call) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    cuda::check(cudaStreamBeginCapture(queue_.stream(), cudaStreamCaptureModeThreadLocal), "recording");
    for (size_t i = 0; i < num_calls; ++i) {
      if (i == 0 || !chained) queue_.fence();
      call(i);
    }
    cuda::check(cudaStreamEndCapture(queue_.stream(), &graph), "recording");
    cuda::check(cudaGraphInstantiate(&instance, graph), "recording");
    cudaEvent_t start = nullptr, end = nullptr;
    cudaEventCreate(&start), cudaEventCreate(&end);
    cuda::check(cudaDeviceSynchronize(), "setting up");
    std::vector<float> milliseconds(11);
    for (float& elapsed : milliseconds) {
      cudaEventRecord(start, queue_.stream());
      cudaGraphLaunch(instance, queue_.stream());
      cudaEventRecord(end, queue_.stream());
      cuda::check(cudaEventSynchronize(end), "timing");
      cudaEventElapsedTime(&elapsed, start, end);
    }
    cudaEventDestroy(start), cudaEventDestroy(end), cudaGraphExecDestroy(instance), cudaGraphDestroy(graph);
    std::sort(milliseconds.begin() + 2, milliseconds.end());  // two warm up
    return milliseconds[6] * 1e3 / static_cast<double>(num_calls);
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

  std::unique_ptr<Backend> backend_ = make_cuda_backend(0);
  cuda::Queue queue_{cudaStreamPerThread, cuda::describe_chip(0)};
  std::vector<Buffer> buffers_;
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
  } else if (words.size() == 2 && words[0] == "attention") {
    Bench bench;
    for (const std::string& shape : split(words[1], ',')) {
      const auto sizes = split(shape, 'x');
      bench.attention(std::stoi(sizes.at(0)), std::stoi(sizes.at(1)), std::stoi(sizes.at(2)));
    }
  } else {
    fail("usage: kernel_bench gemm|sweep ROWS,... OUTPUTSxINPUTS[g],... or attention BATCHxQUERIESxKEYS,...");
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try { tessera::run({argv + 1, argv + argc}); } catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
