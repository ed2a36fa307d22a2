// Downloads and loads a model, with progress on standard error.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "checkpoint/hub.h"
#include "engine/engine.h"

namespace tessera::cli {

// The same options, with notes and a progress bar on standard error.
EngineOptions on_console(EngineOptions options);

std::filesystem::path fetch_model(std::string_view name, const ModelParts& parts);

// As plan_memory, with a draft model that may be a hub id.
MemoryPlan plan_for(const std::filesystem::path& folder, const EngineOptions& options);

// Refuses a bad --chat-template, for a command that renders nothing but takes the flags of those that do.
void check_chat_template(const std::filesystem::path& folder, const std::optional<std::filesystem::path>& file);

// Completes `folder`, which has the model's config.json, unless that already shows that the model cannot run.
std::filesystem::path fetch_weights(std::string_view name, const std::filesystem::path& folder,
                                    const EngineOptions& options);

// Announces the device, the dtype and the context that were chosen.
std::unique_ptr<Engine> load_engine(const std::filesystem::path& folder, const EngineOptions& options);

}  // namespace tessera::cli
