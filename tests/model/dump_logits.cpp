// Runs given steps through the runner and writes the logits, for comparison with transformers.
//
// Each input line is a step, with "row wants_logits num_tokens token..." for each of its slices. A row's first slice is
// its prompt. The output is a row of fp32 logits for each slice that wants one.
#include <algorithm>
#include <iostream>
#include <map>
#include <sstream>

#include "base/format.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "model/adapters.h"
#include "model/weights.h"
#include "runner/runner.h"

namespace tessera {
namespace {

constexpr int32_t page_size = 64;
constexpr const char* usage =
    "usage: dump_logits FOLDER cpu|cuda fp32|bf16|fp16 [--layers N] [--quantize MODE] [--lora DIR]... < steps > "
    "logits\n"
    "The first LoRA is for row 0, the next for row 1, and so on.";

struct Arguments {
  std::string folder;
  std::string device;
  DType dtype = DType::fp32;
  std::optional<int32_t> num_layers;  // the rest are left out
  QuantizeOptions quantize;
  std::vector<std::string> loras;
};

Arguments parse_arguments(const std::vector<std::string>& words) {
  if (words.size() < 3 || words.size() % 2 == 0) throw Error(usage);
  constexpr DType dtypes[] = {DType::fp32, DType::bf16, DType::fp16};
  const DType* dtype = std::ranges::find(dtypes, words[2], [](DType each) { return name_of(each); });
  if (dtype == std::end(dtypes)) throw Error(usage);
  Arguments arguments{words[0], words[1], *dtype};
  for (size_t i = 3; i < words.size(); i += 2) {
    if (words[i] == "--layers") {
      arguments.num_layers = std::stoi(words[i + 1]);
    } else if (words[i] == "--quantize") {
      arguments.quantize.mode = words[i + 1];
    } else if (words[i] == "--lora") {
      arguments.loras.push_back(words[i + 1]);
    } else {
      throw Error(usage);
    }
  }
  return arguments;
}

struct Sequence {
  int32_t prompt_length = 0;
  int32_t length = 0;  // after the last step
  std::vector<int32_t> pages;
};

// All but the pages, and what depends on the model.
StepPlan parse_step(const std::string& line, std::map<int32_t, Sequence>& sequences) {
  StepPlan plan;
  std::istringstream fields(line);
  bool wants_logits = false;
  for (Slice slice; fields >> slice.row >> wants_logits >> slice.num_tokens;) {
    Sequence& sequence = sequences.try_emplace(slice.row, Sequence{slice.num_tokens}).first->second;
    slice.first_token = static_cast<int32_t>(plan.tokens.size());
    slice.position = sequence.length;
    sequence.length += slice.num_tokens;
    for (int32_t i = 0; i < slice.num_tokens; ++i) fields >> plan.tokens.emplace_back();
    if (wants_logits) plan.samples.push_back({.slice = static_cast<int32_t>(plan.slices.size())});
    plan.slices.push_back(slice);
  }
  return plan;
}

void dump_logits(const Arguments& arguments) {
  std::map<int32_t, Sequence> sequences;
  std::vector<StepPlan> steps;
  for (std::string line; std::getline(std::cin, line);) steps.push_back(parse_step(line, sequences));
  int32_t num_tokens = 0;
  int32_t longest = 0;
  for (const auto& [row, sequence] : sequences) {
    num_tokens += round_up(sequence.length, page_size);
    longest = std::max(longest, sequence.length);
  }

  const std::unique_ptr<Backend> backend = arguments.device == "cuda" ? make_cuda_backend(0) : make_cpu_backend(2);
  const Checkpoint checkpoint = open_checkpoint(arguments.folder, arguments.quantize);
  ModelSpec spec = checkpoint.spec;
  spec.num_layers = std::clamp(arguments.num_layers.value_or(spec.num_layers), 1, spec.num_layers);
  spec.layers.resize(spec.num_layers);
  std::vector<AdapterFiles> loras;
  loras.reserve(arguments.loras.size());
  for (const std::string& folder : arguments.loras) loras.push_back(open_adapter(folder, spec));
  const AdapterSizes sizes = measure_adapters(spec, loras, arguments.dtype);
  const MemoryPlan memory = plan_memory(spec, *backend,
                                        {.dtype = arguments.dtype,
                                         .max_batch = 8,
                                         .max_step_tokens = std::max(1024, num_tokens),
                                         .page_size = page_size,
                                         .max_context = longest,
                                         .kv_tokens = 2 * num_tokens,
                                         .adapter_bytes = sizes.bytes,
                                         .max_adapter_rank = sizes.max_rank});
  if (!memory.fits()) throw Error(memory.shortfall);
  Weights weights = load_weights(checkpoint, *backend, arguments.dtype);
  weights.layers.resize(spec.num_layers);
  const Adapters adapters = load_adapters(spec, loras, *backend, arguments.dtype);
  Runner runner(*backend, spec, weights, memory, {.adapters = &adapters});

  // Pages are handed out backwards as they are needed, so no sequence's are in order.
  int32_t num_free_pages = memory.num_pages;
  const PageLayout layout = memory.layout();
  for (StepPlan& plan : steps) {
    for (Slice& slice : plan.slices) {
      Sequence& sequence = sequences[slice.row];
      const int32_t num_pages = layout.num_groups() * layout.pages_for(slice.position + slice.num_tokens);
      while (std::ssize(sequence.pages) < num_pages) sequence.pages.push_back(--num_free_pages);
      slice.first_page = static_cast<int32_t>(plan.pages.size());
      for (int32_t index = 0; index < num_pages; ++index) {
        const bool is_read =
            index / layout.num_groups() >= layout.first_page(index % layout.num_groups(), slice.position);
        plan.pages.push_back(is_read ? sequence.pages[index] : no_page);
      }
      if (slice.row < std::ssize(loras)) slice.adapter = adapters.uses[slice.row].slice_adapter;
      if (spec.two_positions) slice.prefix_keys = sequence.prompt_length - 1;
      if (spec.short_context != 0 && sequence.length > spec.short_context) slice.long_context = 1;
    }
    runner.launch(plan);
    const std::vector<float> logits = runner.read_logits();
    runner.wait();
    std::cout.write(reinterpret_cast<const char*>(logits.data()), std::ssize(std::as_bytes(std::span(logits))));
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try {
  tessera::dump_logits(tessera::parse_arguments({argv + 1, argv + argc}));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
