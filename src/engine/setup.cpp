// The ranges and the defaults of the engine's flags.
#include "engine/setup.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/format.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "model/spec.h"
#include "ranks/launcher.h"
#include "runner/runner.h"
#include "schedule/beam_search.h"

namespace tessera {
namespace {

struct Defaults {
  int32_t max_batch;
  int32_t max_step_tokens;
  int32_t page_size;
};

constexpr Defaults gpu_defaults{.max_batch = 256, .max_step_tokens = 8192, .page_size = 64};
// A CPU is compute-bound long before these, and a larger step would only keep streams and cancellations waiting.
constexpr Defaults cpu_defaults{.max_batch = 64, .max_step_tokens = 256, .page_size = 32};

void check_range(std::string_view name, std::optional<int64_t> value, int64_t least, int64_t most) {
  if (value && (*value < least || *value > most)) {
    fail("{} is {}, but must be from {} to {}.", name, *value, least, most);
  }
}

// Empty for `auto`.
std::optional<DType> parse_dtype(std::string_view text) {
  if (text == "auto") return std::nullopt;
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32}) {
    if (text == name_of(dtype)) return dtype;
  }
  fail("--dtype is '{}', but must be auto, bf16, fp16 or fp32.", text);
}

std::optional<DType> parse_kv_dtype(std::string_view text) {
  if (text == "auto") return std::nullopt;
  if (text == "fp8") return DType::fp8;
  if (text == "int8") return DType::int8;
  fail("--kv-dtype is '{}', but must be auto, fp8 or int8.", text);
}

void check_adapter_names(const std::vector<AdapterOption>& adapters) {
  for (const auto& [name, folder] : adapters) {
    if (name.empty() || folder.empty()) fail("--adapter is '{}={}', but must be NAME=DIR.", name, folder);
    if (std::ranges::count(adapters, name, &AdapterOption::name) > 1) {
      fail("--adapter names '{}' twice. Give each adapter a name of its own.", name);
    }
  }
}

ModelFiles open_model(const std::filesystem::path& folder, const EngineOptions& options,
                      const QuantizeOptions& quantize, bool with_weights) {
  ModelFiles files;
  if (with_weights) files.checkpoint.emplace(open_checkpoint(folder, quantize));
  files.spec = with_weights ? files.checkpoint->spec : read_model_spec(folder, quantize);
  if (options.attention_window && files.spec.two_positions) {
    fail("--attention-window does not suit this model, whose prompt tokens all see each other. Leave it out.");
  }
  if (options.attention_window) limit_attention(files.spec, *options.attention_window);
  return files;
}

// Vocabularies may differ in their padding, which is seldom a hundredth of them.
void check_draft(const ModelSpec& draft, const ModelSpec& spec, const EngineOptions& options) {
  const int32_t num_ids = std::min(spec.vocab_size, options.num_token_ids.value_or(spec.vocab_size / 100 * 99));
  if (draft.vocab_size < num_ids || draft.vocab_size / 100 * 99 > spec.vocab_size) {
    fail("--draft has {} token ids, but the model has {}. Use a draft model with the same tokenizer.", draft.vocab_size,
         spec.vocab_size);
  }
  if (draft.two_positions) fail("--draft is a model with two positions a token, which cannot draft. Use another.");
}

// The GPU's index, or nothing for the CPU.
std::optional<int> choose_gpu(std::string_view device) {
  if (device == "cpu" || (device == "auto" && !gpu_present())) return std::nullopt;
  if (device == "auto" || device == "cuda") return 0;
  constexpr std::string_view prefix = "cuda:";
  if (device.starts_with(prefix)) {
    int index = 0;
    const char* end = device.data() + device.size();
    const auto parsed = std::from_chars(device.data() + prefix.size(), end, index);
    if (parsed.ec == std::errc{} && parsed.ptr == end && index >= 0) return index;
  }
  fail("--device is '{}', but must be auto, cpu, cuda or cuda:N, where N is a GPU's index.", device);
}

std::optional<int> choose_gpu(const EngineOptions& options, int32_t local_rank) {
  if (options.devices.empty()) {
    const std::optional<int> first = choose_gpu(options.device);
    return first ? std::optional(*first + local_rank) : std::nullopt;
  }
  if (local_rank >= std::ssize(options.devices)) {
    fail("--devices names {} GPUs, but this machine has more ranks. Name one for each.", options.devices.size());
  }
  return options.devices[local_rank];
}

void check_ranks(const EngineOptions& options) {
  check_range("--tp", options.tp, 1, max_ranks);
  check_range("--pp", options.pp, 1, max_ranks);
  const int32_t num_ranks = options.tp * options.pp;
  check_range("--tp times --pp", num_ranks, 1, max_ranks);
  if (options.devices.empty()) return;
  if (options.device != "auto" && options.device != "cuda") {
    fail("--devices chooses GPUs, and so cannot go with --device {}. Leave one of them out.", options.device);
  }
  for (const int32_t device : options.devices) check_range("an entry of --devices", device, 0, max_ranks);
  // A launcher may spread the ranks over machines, each of which reads the list from its start.
  if (std::ssize(options.devices) > num_ranks || (std::ssize(options.devices) < num_ranks && !launched_rank())) {
    fail("--devices names {} GPUs, but --tp times --pp is {}. Name one for each rank.", options.devices.size(),
         num_ranks);
  }
}

// How many ranks have the device of this one, if they all start here.
int64_t count_sharers(const EngineOptions& options, const DeviceInfo& device, int32_t rank) {
  if (launched_rank()) return 1;
  if (!device.is_gpu) return options.tp * options.pp;
  return options.devices.empty() ? 1 : std::ranges::count(options.devices, options.devices[rank]);
}

}  // namespace

void check_options(const EngineOptions& options) {
  parse_dtype(options.dtype);
  parse_kv_dtype(options.kv_dtype);
  parse_quantization({options.quantize, options.group_size});
  check_adapter_names(options.adapters);
  check_ranks(options);
  check_range("--attention-window", options.attention_window, 1, 1 << 30);
  check_range("--draft-tokens", options.draft_tokens, 1, max_draft_tokens);
  check_range("--max-beam-width", options.max_beam_width, 1, max_beam_width);
  check_range("--max-context", options.max_context, 2, 1 << 30);
  check_range("--max-batch", options.max_batch, 1, 1 << 15);
  check_range("--max-step-tokens", options.max_step_tokens, 1, 1 << 20);
  check_range("--kv-tokens", options.kv_tokens, 2, 1 << 30);
  check_range("--page-size", options.page_size, 1, 1024);
  check_range("--threads", options.threads, 1, max_cpu_threads);
  check_range("num_token_ids", options.num_token_ids, 1, std::numeric_limits<int32_t>::max());
  check_range("max_virtual_tokens", options.max_virtual_tokens, 0, 1 << 20);
  if (options.max_virtual_tokens > 0 && (options.tp > 1 || options.pp > 1)) {
    fail("max_virtual_tokens cannot be combined with tp or pp. Load the tables as prompt-tuning adapters instead.");
  }
  check_range("plans_outstanding", options.plans_outstanding, 1, Runner::max_outstanding);
  if (!(options.memory_fraction > 0 && options.memory_fraction <= 1)) {
    fail("--memory-fraction is {}, but must be above 0 and at most 1.", options.memory_fraction);
  }
}

bool wants_gpu(const EngineOptions& options) { return choose_gpu(options, 0).has_value(); }

std::unique_ptr<Backend> make_backend(const EngineOptions& options, int32_t local_rank) {
  const std::optional<int> gpu = choose_gpu(options, local_rank);
  return gpu ? make_cuda_backend(*gpu) : make_cpu_backend(options.threads.value_or(0));
}

EngineFiles open_models(const std::filesystem::path& folder, const EngineOptions& options, bool with_weights) {
  EngineFiles files{open_model(folder, options, {options.quantize, options.group_size}, with_weights)};
  const ModelSpec& spec = files.model.spec;
  check_split(spec, options.tp, options.pp);
  for (const auto& [name, adapter_folder] : options.adapters) {
    try {
      files.model.adapters.push_back(open_adapter(adapter_folder, spec));
    } catch (const Error& error) {
      fail("--adapter {}: {}", name, error.what());
    }
  }
  if (options.max_virtual_tokens > 0) {  // the last adapter is rows with no values, for requests' prompt tables
    files.model.adapters.push_back({.prompt = {.shape = {options.max_virtual_tokens, spec.width}}});
  }
  if (options.draft.empty() || options.draft == ngram_drafts) return files;
  try {
    files.draft = open_model(options.draft, options, {}, with_weights);
  } catch (const Error& error) {
    fail("--draft: {}", error.what());
  }
  check_draft(files.draft->spec, spec, options);
  return files;
}

MemoryPlan plan_memory(const EngineFiles& files, const Backend& backend, const EngineOptions& options) {
  if (options.tp * options.pp == 1) return plan_rank(files, backend, options, 0, {});
  const DeviceInfo device = backend.info();
  std::vector<int64_t> free_bytes(options.tp * options.pp);
  for (int32_t rank = 0; rank < std::ssize(free_bytes); ++rank) {
    free_bytes[rank] = device.free_bytes / count_sharers(options, device, rank);
  }
  return plan_ranks(files, backend, options, free_bytes);
}

MemoryPlan plan_ranks(const EngineFiles& files, const Backend& backend, const EngineOptions& options,
                      std::span<const int64_t> free_bytes) {
  std::vector<MemoryPlan> plans(free_bytes.size());
  RankShare share;
  const auto all_fit = [&] {
    for (int32_t rank = 0; rank < std::ssize(plans); ++rank) {
      share.free_bytes = free_bytes[rank];
      plans[rank] = plan_rank(files, backend, options, rank, share);
    }
    return std::ranges::all_of(plans, &MemoryPlan::fits);
  };
  if (all_fit()) {
    share.context =
        std::ranges::min(plans, {}, [](const MemoryPlan& plan) { return plan.limits.max_context; }).limits.max_context;
    if (all_fit()) share.num_pages = std::ranges::min(plans, {}, &MemoryPlan::num_pages).num_pages;
    all_fit();
  }
  MemoryPlan first = plans.front();
  if (const auto unfit = std::ranges::find_if_not(plans, &MemoryPlan::fits); unfit != plans.end()) {
    first.shortfall = format_text("rank {}'s part of {}", unfit - plans.begin(), unfit->shortfall);
  }
  first.ranks = std::move(plans);
  return first;
}

MemoryPlan plan_rank(const EngineFiles& files, const Backend& backend, const EngineOptions& options, int32_t rank,
                     const RankShare& share) {
  const ModelSpec spec = shard_of(files.model.spec, {options.tp, options.pp, rank});
  const DeviceInfo device = backend.info();
  DType automatic = spec.stored_dtype;
  if (device.is_gpu && automatic == DType::fp32) automatic = DType::bf16;
  const DType dtype = parse_dtype(options.dtype).value_or(automatic);
  const Defaults& defaults = device.is_gpu ? gpu_defaults : cpu_defaults;
  const int32_t max_batch = options.max_batch.value_or(defaults.max_batch);
  if (options.max_beam_width > max_batch) {
    fail("--max-beam-width is {}, but --max-batch is only {}. Lower the first or raise the second.",
         *options.max_beam_width, max_batch);
  }
  const AdapterSizes adapters =
      files.model.adapters.empty() ? AdapterSizes{} : measure_adapters(spec, files.model.adapters, dtype);
  return plan_memory(
      spec, backend,
      {.dtype = dtype,
       .max_batch = max_batch,
       .max_step_tokens = options.max_step_tokens.value_or(std::max(defaults.max_step_tokens, max_batch)),
       .page_size = options.page_size.value_or(defaults.page_size),
       .memory_fraction = options.memory_fraction,
       .max_context = options.max_context,
       .kv_tokens = options.kv_tokens,
       .kv_dtype = parse_kv_dtype(options.kv_dtype),
       .max_speculative_tokens = max_speculative_tokens(device),
       .adapter_bytes = adapters.bytes,
       .max_adapter_rank = adapters.max_rank,
       .draft = files.draft && rank == 0 ? &files.draft->spec : nullptr,
       .deterministic = options.deterministic,
       .free_bytes = share.free_bytes,
       .shared_context = share.context,
       .shared_pages = share.num_pages});
}

int32_t max_speculative_tokens(const DeviceInfo& device) { return device.is_gpu ? 128 : 32; }

}  // namespace tessera
