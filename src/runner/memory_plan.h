// How a device's memory is divided between weights, workspace and KV pages. It is fixed at start.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "schedule/page_layout.h"

namespace tessera {

struct ModelSpec;

struct MemoryOptions {
  DType dtype = DType::bf16;  // of the weights
  int32_t max_batch = 0;
  int32_t max_step_tokens = 0;
  int32_t page_size = 0;
  double memory_fraction = 0.9;
  std::optional<int32_t> max_context;  // unset: the longest that fits
  std::optional<int64_t> kv_tokens;    // unset: chosen for the device
  std::optional<DType> kv_dtype;       // fp8 or int8; unset: the model's type
  int32_t max_speculative_tokens = 0;  // in a step that checks drafts; there are at least as many rows of logits
  int64_t adapter_bytes = 0;
  int32_t max_adapter_rank = 0;
  const ModelSpec* draft = nullptr;  // a second model, whose cache holds as many tokens
  bool deterministic = false;
  // For one of several ranks: its share of the device, and what all of them can afford.
  std::optional<int64_t> free_bytes;
  std::optional<int32_t> shared_context;
  std::optional<int32_t> shared_pages;
};

// Which part of which group's pages holds a layer's keys and values.
struct LayerPlace {
  int32_t group = 0;
  int32_t index = 0;  // below `layers_per_group`
};

struct MemoryPlan {
  DeviceInfo device;
  DType dtype = DType::bf16;  // of the weights
  DType kv_dtype = DType::bf16;
  StepLimits limits;  // tokens in a step, sequences in a batch, tokens in a sequence
  int32_t page_size = 0;
  int32_t num_pages = 0;
  std::vector<int32_t> group_windows{0};  // see PageLayout
  int32_t layers_per_group = 0;
  std::vector<LayerPlace> layer_places;
  int32_t max_adapter_rank = 0;
  bool deterministic = false;

  int64_t budget_bytes = 0;  // what the parts below may take
  int64_t weight_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t kv_bytes = 0;
  int64_t adapter_bytes = 0;
  std::shared_ptr<const MemoryPlan> draft;  // of the draft model, if there is one
  std::vector<MemoryPlan> ranks;            // with several, rank 0's plan holds those of all

  // Empty if the plan fits. Otherwise a message for the user, and the sizes are those of the least that was asked for.
  std::string shortfall;

  bool fits() const { return shortfall.empty(); }
  PageLayout layout() const { return {page_size, group_windows}; }
  // Held in every layer. Layers with a window keep only their newest, so sequences can be longer.
  int64_t kv_tokens() const { return num_pages / std::ssize(group_windows) * page_size; }
  int64_t draft_bytes() const { return draft ? draft->total_bytes() : 0; }
  int64_t total_bytes() const { return weight_bytes + workspace_bytes + kv_bytes + adapter_bytes + draft_bytes(); }
};

// Allocates nothing. Throws an Error if the options contradict the model or each other, or the back end cannot run it.
MemoryPlan plan_memory(const ModelSpec& spec, const Backend& backend, const MemoryOptions& options);

}  // namespace tessera
