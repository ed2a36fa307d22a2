// The ranges and the defaults of the engine's flags.
#include "engine/setup.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/format.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "model/spec.h"
#include "runner/runner.h"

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

}  // namespace

void check_options(const EngineOptions& options) {
  parse_dtype(options.dtype);
  const std::pair<const char*, bool> unsupported[] = {{"--quantize", !options.quantize.empty()},
                                                      {"--kv-dtype", options.kv_dtype != "auto"},
                                                      {"--attention-window", options.attention_window.has_value()},
                                                      {"--draft", !options.draft.empty()},
                                                      {"--adapter", !options.adapters.empty()}};
  for (const auto& [name, is_used] : unsupported) {
    if (is_used) fail("{} is not supported. Leave it out.", name);
  }
  check_range("--max-context", options.max_context, 2, 1 << 30);
  check_range("--max-batch", options.max_batch, 1, 1 << 15);
  check_range("--max-step-tokens", options.max_step_tokens, 1, 1 << 20);
  check_range("--kv-tokens", options.kv_tokens, 2, 1 << 30);
  check_range("--page-size", options.page_size, 1, 1024);
  check_range("--threads", options.threads, 1, max_cpu_threads);
  check_range("num_token_ids", options.num_token_ids, 1, std::numeric_limits<int32_t>::max());
  check_range("plans_outstanding", options.plans_outstanding, 1, Runner::max_outstanding);
  if (!(options.memory_fraction > 0 && options.memory_fraction <= 1)) {
    fail("--memory-fraction is {}, but must be above 0 and at most 1.", options.memory_fraction);
  }
}

std::unique_ptr<Backend> make_backend(const EngineOptions& options) {
  const std::optional<int> gpu = choose_gpu(options.device);
  return gpu ? make_cuda_backend(*gpu) : make_cpu_backend(options.threads.value_or(0));
}

MemoryOptions memory_options(const EngineOptions& options, const ModelSpec& spec, const DeviceInfo& device) {
  DType automatic = spec.stored_dtype;
  if (device.is_gpu && automatic == DType::fp32) automatic = DType::bf16;
  const Defaults& defaults = device.is_gpu ? gpu_defaults : cpu_defaults;
  const int32_t max_batch = options.max_batch.value_or(defaults.max_batch);
  return {.dtype = parse_dtype(options.dtype).value_or(automatic),
          .max_batch = max_batch,
          .max_step_tokens = options.max_step_tokens.value_or(std::max(defaults.max_step_tokens, max_batch)),
          .page_size = options.page_size.value_or(defaults.page_size),
          .memory_fraction = options.memory_fraction,
          .max_context = options.max_context,
          .kv_tokens = options.kv_tokens};
}

}  // namespace tessera
