// LoRA and prompt-tuning adapters from PEFT folders: how much room they need, and their weights in a back end's memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "model/spec.h"
#include "ops/backend.h"

namespace tessera {

// A module gains scale * up * down.
struct LowRankUpdate {
  StoredTensor down;  // [rank, inputs]
  StoredTensor up;    // [outputs, rank]
  float scale = 1;
};

// A folder that has been checked against a model. It has either updates or a prompt.
struct AdapterFiles {
  std::optional<Safetensors> files;                           // empty for rows that are filled later
  std::map<std::string, LowRankUpdate, std::less<>> updates;  // by module: "layers.0.mlp.up_proj"
  StoredTensor prompt;                                        // [virtual tokens, width]
};

// Throws an Error that names any setting or tensor that is not supported, or that does not fit the model.
AdapterFiles open_adapter(const std::filesystem::path& folder, const ModelSpec& spec);

struct AdapterSizes {
  int64_t bytes = 0;     // of the one allocation that `load_adapters` makes
  int32_t max_rank = 0;  // for `carve_activations`; 0 without LoRA
};

AdapterSizes measure_adapters(const ModelSpec& spec, std::span<const AdapterFiles> adapters, DType dtype);

// What a sequence does to use an adapter.
struct AdapterUse {
  int32_t slice_adapter = no_adapter;  // for Slice::adapter
  std::vector<int32_t> virtual_ids;  // go before its prompt; all are past the vocabulary, and no two adapters share any
};

// What one forward pass reads of the adapters.
struct StepAdapters {
  Matrix virtual_tokens;
  std::span<const PerSite<AdapterWeights>> layers;  // empty if no slice has an adapter; a rank of 0 is no update
};

struct Adapters {
  Buffer memory;
  std::vector<AdapterUse> uses;  // in the order given
  Matrix virtual_tokens;
  std::vector<PerSite<AdapterWeights>> layers;

  // The two answers enqueue different operations, so they need different GraphKey variants.
  StepAdapters for_step(bool some_slice_has_adapter) const {
    return {virtual_tokens, std::span(layers).first(some_slice_has_adapter ? layers.size() : 0)};
  }
};

Adapters load_adapters(const ModelSpec& spec, std::span<const AdapterFiles> adapters, Backend& backend, DType dtype);

}  // namespace tessera
