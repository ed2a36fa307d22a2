// Gets a model from its name to an engine. Progress goes to the options' `on_load_progress`, and notes to their logger.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "checkpoint/hub.h"
#include "engine/engine.h"

namespace tessera::loading {

std::filesystem::path fetch(std::string_view name, const ModelParts& parts, const EngineOptions& options);

// As plan_memory, with a draft model that may be a hub id.
MemoryPlan plan(const std::filesystem::path& folder, EngineOptions options);

// Completes `folder`, which has the model's config.json, unless that already shows that the model cannot run.
std::filesystem::path fetch_weights(std::string_view name, const std::filesystem::path& folder,
                                    const EngineOptions& options);

// Fetches any draft model first.
std::unique_ptr<Engine> load_engine(const std::filesystem::path& folder, EngineOptions options);

// Logs the device, the dtype and the context that were chosen, and what the user should know of the checkpoint.
void announce(const ModelSpec& spec, const MemoryPlan& plan, bool has_kv_scales, const EngineOptions& options);

}  // namespace tessera::loading
