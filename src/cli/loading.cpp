#include "cli/loading.h"

#include "base/format.h"
#include "cli/console.h"
#include "engine/setup.h"
#include "model/spec.h"
#include "text/chat_template.h"

namespace tessera::cli {
namespace {

void fetch_draft(EngineOptions& options, bool with_weights) {
  if (options.draft.empty() || options.draft == ngram_drafts) return;
  options.draft = fetch_model(options.draft, {.tokenizer = false, .weights = with_weights});
}

}  // namespace

std::filesystem::path fetch_model(std::string_view name, const ModelParts& parts) {
  ProgressBar bar;
  const auto progress = [&bar](std::string_view file, int64_t done_bytes, int64_t total_bytes) {
    bar.update(format_text("Downloading {}", file), done_bytes, total_bytes);
  };
  return resolve_model(name, parts, progress, [](std::string_view file) {
    print_note(format_text("Waiting for another program that is downloading {}", file));
  });
}

MemoryPlan plan_for(const std::filesystem::path& folder, const EngineOptions& options) {
  EngineOptions local = options;
  fetch_draft(local, false);
  return plan_memory(folder, local);
}

void check_chat_template(const std::filesystem::path& folder, const std::optional<std::filesystem::path>& file) {
  if (file) ChatTemplate::load(folder, file);
}

std::filesystem::path fetch_weights(std::string_view name, const std::filesystem::path& folder,
                                    const EngineOptions& options) {
  if (options.random_weights || folder == name) return folder;
  if (const MemoryPlan plan = plan_for(folder, options); !plan.fits()) throw Error(plan.shortfall);
  return fetch_model(name, {.tokenizer = false});
}

std::unique_ptr<Engine> load_engine(const std::filesystem::path& folder, EngineOptions options) {
  fetch_draft(options, !options.random_weights);
  ProgressBar bar;
  options.on_load_progress = [&bar](std::string_view /*what*/, int64_t done_bytes, int64_t total_bytes) {
    bar.update("Loading weights", done_bytes, total_bytes);
  };
  auto engine = std::make_unique<Engine>(folder, options, nullptr);

  const MemoryPlan& plan = engine->memory_plan();
  const int32_t longest = engine->spec().max_context;
  print_note(format_text("Running on {} in {}{}, with a context of {} tokens{}", plan.device.name, name_of(plan.dtype),
                         options.random_weights ? " with random weights" : "", plan.limits.max_context,
                         plan.limits.max_context < longest ? format_text(" (the model allows {})", longest) : ""));
  if (const std::string how = engine->spec().quantization.describe(); how != "none") print_note("Quantized: " + how);
  if (options.kv_dtype == "fp8" && !engine->has_kv_scales()) {
    print_note("note: the checkpoint has no scales for an fp8 KV cache, so they are 1");
  }
  if (!engine->spec().notice.empty()) print_note("note: " + engine->spec().notice);
  return engine;
}

}  // namespace tessera::cli
