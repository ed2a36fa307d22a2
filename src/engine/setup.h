// Checks the engine's options, and turns them into a back end and a memory plan.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "model/adapters.h"
#include "model/shard.h"
#include "model/weights.h"
#include "runner/memory_plan.h"
#include "tessera/options.h"

namespace tessera {

// The value of `draft` that names no folder.
inline constexpr std::string_view ngram_drafts = "ngram";

// Throws an Error that names the flag whose value is out of range.
void check_options(const EngineOptions& options);

bool wants_gpu(const EngineOptions& options);

// `local_rank` counts the ranks before this one on its machine.
std::unique_ptr<Backend> make_backend(const EngineOptions& options, int32_t local_rank = 0);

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

// Fills in the device's defaults. Several ranks are taken to have devices like this one, on this machine.
MemoryPlan plan_memory(const EngineFiles& files, const Backend& backend, const EngineOptions& options);

// What a rank may use, and what all ranks have settled on so far.
struct RankShare {
  std::optional<int64_t> free_bytes;
  std::optional<int32_t> context;
  std::optional<int32_t> num_pages;
};

// Rank 0 alone holds the draft model.
MemoryPlan plan_rank(const EngineFiles& files, const Backend& backend, const EngineOptions& options, int32_t rank,
                     const RankShare& share);

// Rank 0's plan, with those of all in `ranks`. They have the longest context, and the most pages, that each can afford.
MemoryPlan plan_ranks(const EngineFiles& files, const Backend& backend, const EngineOptions& options,
                      std::span<const int64_t> free_bytes);

// A step of up to this many tokens takes little longer than a step of one.
int32_t max_speculative_tokens(const DeviceInfo& device);

}  // namespace tessera
