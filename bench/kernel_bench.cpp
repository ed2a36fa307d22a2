// Times the GPU's GEMM on random data, and prints a JSON line for each case.
//
//   kernel_bench gemm MODE,... ROWS,... OUTPUTSxINPUTS[g],...    the planned instance; g marks a gated weight
//
// A mode is bf16, fp8, fp8-blocks, int8, w8a16, w4a16 or w4a8. Inputs of 8 bits have a scale for each row.
#include <cstdio>

#include "linear_bench.h"

namespace tessera {
namespace {

void run(const std::vector<std::string>& words) {
  if (words.size() != 4 || words[0] != "gemm") {
    fail("usage: kernel_bench gemm MODE,... ROWS,... OUTPUTSxINPUTS[g],... For a sweep, see tile-profile sweep.");
  }
  std::vector<int32_t> row_counts;
  for (const std::string& count : split(words[2], ',')) row_counts.push_back(std::stoi(count));
  LinearBench bench;
  for (const std::string& mode : split(words[1], ',')) {
    for (const std::string& shape : split(words[3], ',')) {
      const auto sizes = split(shape, 'x');
      Weight weight{
          .num_outputs = std::stoi(sizes.at(0)), .num_inputs = std::stoi(sizes.at(1)), .gated = shape.ends_with('g')};
      weight.quantization = quantization_of(mode);
      bench.gemm(row_counts, weight, false, [&](const LinearTiming& timing) {
        LinearBench::print(
            format_text(R"({{"mode":"{}","rows":{},"outputs":{},"inputs":{},"instance":{},"splits":{},"planned":{},)"
                        R"("us":{:.2f},"correct":{}}})",
                        mode, timing.num_rows, weight.num_outputs, weight.num_inputs, timing.plan.instance,
                        timing.plan.num_splits, timing.planned, timing.microseconds, timing.correct));
      });
    }
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try { tessera::run({argv + 1, argv + argc}); } catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
