// The shape that a step is padded to, and where its inputs and activations lie in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/workspace.h"
#include "model/forward.h"
#include "runner/memory_plan.h"
#include "schedule/step.h"

namespace tessera {

// The counts that a step is launched with, padding included.
struct StepShape {
  int32_t num_tokens = 0;
  int32_t num_slices = 0;
  int32_t num_samples = 0;
  bool single_tokens = false;
};

// Above this, launching costs little beside the step, and padding would cost more.
inline constexpr int32_t max_graph_tokens = 512;

StepShape exact_shape(const StepPlan& plan);

// One of a few dozen shapes, in which `num_slices` follows from `num_tokens`. For steps of up to max_graph_tokens.
StepShape graph_shape(const StepShape& exact, const StepLimits& limits);

// The lengths of the lists that are never padded.
struct ListSizes {
  int64_t num_pages = 0;
  int64_t num_scored_samples = 0;
  int64_t num_scored_prompt_tokens = 0;
  int64_t num_copies = 0;
  int64_t num_candidate_offsets = 0;
};

// What the host uploads for a step, as one block. A graph reads nothing after the pages, so the offsets that it uses
// depend on the shape alone.
struct StepInputs {
  Slice* slices = nullptr;
  SampleRow* samples = nullptr;
  int32_t* tokens = nullptr;
  int32_t* pages = nullptr;
  int32_t* num_top = nullptr;
  int32_t* prompt_from = nullptr;
  int32_t* prompt_tokens = nullptr;
  int32_t* prompt_num_top = nullptr;
  PageCopy* copies = nullptr;
  int32_t* candidate_offsets = nullptr;
  int64_t size_bytes = 0;
};

// With a null block it only measures.
StepInputs carve_inputs(std::byte* block, const StepShape& shape, const ListSizes& sizes);

inline int64_t max_candidates(const StepLimits& limits) { return int64_t{max_row_candidates} * limits.max_slices; }

// The logits that follow a step's token are for a sample or for the prompt, never both.
inline int64_t max_scores(const StepLimits& limits) { return limits.max_tokens; }

// The whole workspace, with room for the largest step.
struct StepMemory {
  std::byte* inputs = nullptr;
  int64_t input_bytes = 0;
  std::byte* edits = nullptr;
  int64_t edit_bytes = 0;
  int32_t* positions = nullptr;
  int32_t* slots = nullptr;
  int32_t* token_slices = nullptr;
  int32_t* sampled_from = nullptr;
  int32_t* sampled = nullptr;
  TokenScores* scores = nullptr;  // the samples', then the prompts'
  Candidate* candidates = nullptr;
  Matrix draft_logits;  // fp32
  RowState* rows = nullptr;
  Activations activations;
  std::byte* scratch = nullptr;
};

Workload workload_of(const ModelSpec& spec, const MemoryPlan& memory);

StepMemory carve_step_memory(Workspace& workspace, const ModelSpec& spec, const Backend& backend,
                             const MemoryPlan& memory);

}  // namespace tessera
