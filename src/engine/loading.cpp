// Small files come first, so that a model that cannot run is refused before its weights download.
#include "engine/loading.h"

#include "base/format.h"
#include "engine/setup.h"
#include "model/spec.h"

namespace tessera {
namespace loading {
namespace {

void fetch_draft(EngineOptions& options, bool with_weights) {
  if (options.draft.empty() || options.draft == ngram_drafts) return;
  try {
    options.draft = fetch(options.draft, {.tokenizer = false, .weights = with_weights}, options);
  } catch (const Error& error) {
    fail("--draft: {}", error.what());
  }
}

}  // namespace

std::filesystem::path fetch(std::string_view name, const ModelParts& parts, const EngineOptions& options) {
  return resolve_model(name, parts, options.on_load_progress, [&](std::string_view file) {
    options.logger.log(LogLevel::info, format_text("Waiting for another program that is downloading {}", file));
  });
}

MemoryPlan plan(const std::filesystem::path& folder, EngineOptions options) {
  fetch_draft(options, false);
  return plan_memory(folder, options);
}

std::filesystem::path fetch_weights(std::string_view name, const std::filesystem::path& folder,
                                    const EngineOptions& options) {
  if (options.random_weights || folder == name) return folder;
  if (const MemoryPlan memory = plan(folder, options); !memory.fits()) throw Error(memory.shortfall);
  return fetch(name, {.tokenizer = false}, options);
}

std::unique_ptr<Engine> load_engine(const std::filesystem::path& folder, EngineOptions options) {
  fetch_draft(options, !options.random_weights);
  return std::make_unique<Engine>(folder, options, nullptr);
}

void announce(const ModelSpec& spec, const MemoryPlan& plan, bool has_kv_scales, const EngineOptions& options) {
  const Logger& logger = options.logger;
  const int32_t context = plan.limits.max_context;
  logger.log(LogLevel::info,
             format_text("Running on {} in {}{}, with a context of {} tokens{}", plan.device.name, name_of(plan.dtype),
                         options.random_weights ? " with random weights" : "", context,
                         context < spec.max_context ? format_text(" (the model allows {})", spec.max_context) : ""));
  if (spec.world.size() > 1) {
    logger.log(LogLevel::info,
               format_text("Divided between {} ranks: --tp {} --pp {}", spec.world.size(), options.tp, options.pp));
  }
  if (const std::string how = spec.quantization.describe(); how != "none") {
    logger.log(LogLevel::info, "Quantized: " + how);
  }
  if (options.kv_dtype == "fp8" && !has_kv_scales) {
    logger.log(LogLevel::warning, "the checkpoint has no scales for an fp8 KV cache, so they are 1");
  }
  if (!spec.notice.empty()) logger.log(LogLevel::warning, spec.notice);
}

}  // namespace loading

ModelConfig read_model_config(const std::string& model) {
  const ModelSpec spec = read_model_spec(loading::fetch(model, {.tokenizer = false, .weights = false}, {}));
  return static_cast<const ModelConfig&>(spec);
}

}  // namespace tessera
