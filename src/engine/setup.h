// Checks the engine's options, and turns them into a back end and a memory plan.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "model/adapters.h"
#include "model/weights.h"
#include "runner/memory_plan.h"
#include "tessera/options.h"

namespace tessera {

// The value of `draft` that names no folder.
inline constexpr std::string_view ngram_drafts = "ngram";

// Throws an Error that names the flag whose value is out of range.
void check_options(const EngineOptions& options);

std::unique_ptr<Backend> make_backend(const EngineOptions& options);

// A model that has been checked, with no weight read yet.
struct ModelFiles {
  ModelSpec spec;  // as the options have it run
  std::optional<Checkpoint> checkpoint;
  std::vector<AdapterFiles> adapters;
};

struct EngineFiles {
  ModelFiles model;
  std::optional<ModelFiles> draft;
};

// Without weights, a model needs only its config.json.
EngineFiles open_models(const std::filesystem::path& folder, const EngineOptions& options, bool with_weights);

// Fills in the device's defaults.
MemoryPlan plan_memory(const EngineFiles& files, const Backend& backend, const EngineOptions& options);

// A step of up to this many tokens takes little longer than a step of one.
int32_t max_speculative_tokens(const DeviceInfo& device);

}  // namespace tessera
