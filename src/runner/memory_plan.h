// How a device's memory is divided between weights, workspace and KV pages. It is fixed at start.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ops/backend.h"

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
};

struct MemoryPlan {
  DeviceInfo device;
  DType dtype = DType::bf16;  // of the weights
  DType kv_dtype = DType::bf16;
  StepLimits limits;  // tokens in a step, sequences in a batch, tokens in a sequence
  int32_t page_size = 0;
  int32_t num_pages = 0;

  int64_t budget_bytes = 0;  // what the three parts below may take
  int64_t weight_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t kv_bytes = 0;

  // Empty if the plan fits. Otherwise a message for the user, and the sizes are those of the least that was asked for.
  std::string shortfall;

  bool fits() const { return shortfall.empty(); }
  int64_t kv_tokens() const { return int64_t{num_pages} * page_size; }
  int64_t total_bytes() const { return weight_bytes + workspace_bytes + kv_bytes; }
};

// Allocates nothing. Throws an Error if the options contradict the model or each other, or the back end cannot run it.
MemoryPlan plan_memory(const ModelSpec& spec, const Backend& backend, const MemoryOptions& options);

}  // namespace tessera
