// Turns the MODEL of a command line into a folder, downloading what is missing.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "tessera/progress.h"

namespace tessera {

// The parts of a model that a command needs. Each is fetched if the model has it; its reader reports it if not.
struct ModelParts {
  bool config = true;     // config.json, generation_config.json and hf_quant_config.json
  bool tokenizer = true;  // tokenizer.json, its settings and chat templates
  bool weights = true;
};

// Called once before waiting for another program that is downloading `file`. May be empty.
using Waiting = std::function<void(std::string_view file)>;

// `model` is a folder, which is returned as it is, or a Hugging Face id, org/name[@revision], which gives a snapshot in
// huggingface_hub's cache. Reads the same environment variables as huggingface_hub.
std::filesystem::path resolve_model(std::string_view model, const ModelParts& parts = {}, const Progress& progress = {},
                                    const Waiting& waiting = {});

}  // namespace tessera
