// Downloads and loads a model, with progress on standard error.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "checkpoint/hub.h"
#include "engine/engine.h"

namespace tessera::cli {

std::filesystem::path fetch_model(std::string_view name, const ModelParts& parts);

// Completes `folder`, which has the model's config.json, unless that already shows that the model cannot run.
std::filesystem::path fetch_weights(std::string_view name, const std::filesystem::path& folder,
                                    const EngineOptions& options);

// Announces the device, the dtype and the context that were chosen.
std::unique_ptr<Engine> load_engine(const std::filesystem::path& folder, EngineOptions options);

}  // namespace tessera::cli
