// Runs given steps through the runner and writes the logits, for comparison with transformers.
//
//   dump_logits FOLDER cpu|cuda fp32|bf16|fp16 < steps > logits
//
// Each input line is a step, with "row wants_logits num_tokens token..." for each of its slices. The output is a row
// of fp32 logits for each slice that wants one.
#include <iostream>
#include <map>
#include <sstream>

#include "base/format.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "model/weights.h"
#include "runner/runner.h"

namespace tessera {
namespace {

constexpr int32_t page_size = 64;

struct Sequence {
  int32_t length = 0;
  std::vector<int32_t> pages;
};

// Pages are handed out backwards as they are needed, so no sequence's are in order.
StepPlan parse_step(const std::string& line, std::map<int32_t, Sequence>& sequences, int32_t& num_free_pages) {
  StepPlan plan;
  std::istringstream fields(line);
  bool wants_logits = false;
  for (Slice slice; fields >> slice.row >> wants_logits >> slice.num_tokens;) {
    Sequence& sequence = sequences[slice.row];
    slice.first_token = static_cast<int32_t>(plan.tokens.size());
    slice.first_page = static_cast<int32_t>(plan.pages.size());
    slice.position = sequence.length;
    for (int32_t i = 0; i < slice.num_tokens; ++i) {
      fields >> plan.tokens.emplace_back();
      if (sequence.length++ % page_size == 0) sequence.pages.push_back(--num_free_pages);
    }
    if (num_free_pages < 0) fail("the steps need more pages than there are");
    plan.pages.insert(plan.pages.end(), sequence.pages.begin(), sequence.pages.end());
    if (wants_logits) plan.samples.push_back({.slice = static_cast<int32_t>(plan.slices.size())});
    plan.slices.push_back(slice);
  }
  return plan;
}

void dump_logits(const std::string& folder, const std::string& device, DType dtype) {
  const std::unique_ptr<Backend> backend = device == "cuda" ? make_cuda_backend(0) : make_cpu_backend(2);
  const Checkpoint checkpoint = open_checkpoint(folder);
  const MemoryPlan memory = plan_memory(checkpoint.spec, *backend,
                                        {.dtype = dtype,
                                         .max_batch = 8,
                                         .max_step_tokens = 1024,
                                         .page_size = page_size,
                                         .max_context = 512,
                                         .kv_tokens = 2048});
  if (!memory.fits()) throw Error(memory.shortfall);
  const Weights weights = load_weights(checkpoint, *backend, dtype);
  Runner runner(*backend, checkpoint.spec, weights, memory);

  std::map<int32_t, Sequence> sequences;
  int32_t num_free_pages = memory.num_pages;
  for (std::string line; std::getline(std::cin, line);) {
    runner.launch(parse_step(line, sequences, num_free_pages));
    const std::vector<float> logits = runner.read_logits();
    runner.wait();
    std::cout.write(reinterpret_cast<const char*>(logits.data()), std::ssize(std::as_bytes(std::span(logits))));
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try {
  using tessera::DType;
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    if (argc == 4 && name_of(dtype) == argv[3]) {
      tessera::dump_logits(argv[1], argv[2], dtype);
      return 0;
    }
  }
  std::cerr << "usage: dump_logits FOLDER cpu|cuda fp32|bf16|fp16 < steps > logits\n";
  return 2;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
