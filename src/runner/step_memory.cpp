// Pads steps to graph shapes, and carves the workspace.
#include "runner/step_memory.h"

#include <algorithm>

#include "runner/edit_uploader.h"

namespace tessera {
namespace {

int32_t padded_tokens(int32_t count) { return count <= 8 ? 8 : round_up(count, count <= 64 ? 16 : 32); }

// The head streams its weights whatever the rows, so coarse buckets cost little and keep the graphs few.
int32_t padded_samples(int32_t count, int32_t most) {
  for (const int32_t bucket : {0, 8, 64}) {
    if (count <= bucket) return std::min(bucket, most);
  }
  return most;
}

}  // namespace

StepShape exact_shape(const StepPlan& plan) {
  return {.num_tokens = static_cast<int32_t>(plan.tokens.size()),
          .num_slices = static_cast<int32_t>(plan.slices.size()),
          .num_samples = static_cast<int32_t>(plan.samples.size()),
          .single_tokens = plan.tokens.size() == plan.slices.size()};
}

StepShape graph_shape(const StepShape& exact, const StepLimits& limits) {
  const int32_t num_tokens = std::min(padded_tokens(exact.num_tokens), limits.max_tokens);
  const int32_t num_slices = std::min(num_tokens, limits.max_slices);
  return {.num_tokens = num_tokens,
          .num_slices = num_slices,
          .num_samples = exact.single_tokens
                             ? num_slices
                             : padded_samples(exact.num_samples, std::min(num_tokens, limits.max_samples)),
          .single_tokens = exact.single_tokens};
}

StepInputs carve_inputs(std::byte* block, const StepShape& shape, const ListSizes& sizes) {
  Workspace pieces(block);
  return {.slices = pieces.take<Slice>(shape.num_slices),
          .samples = pieces.take<SampleRow>(shape.num_samples),
          .tokens = pieces.take<int32_t>(shape.num_tokens),
          .pages = pieces.take<int32_t>(sizes.num_pages),
          .num_top = pieces.take<int32_t>(sizes.num_scored_samples),
          .prompt_from = pieces.take<int32_t>(sizes.num_scored_prompt_tokens),
          .prompt_tokens = pieces.take<int32_t>(sizes.num_scored_prompt_tokens),
          .prompt_num_top = pieces.take<int32_t>(sizes.num_scored_prompt_tokens),
          .copies = pieces.take<PageCopy>(sizes.num_copies),
          .candidate_offsets = pieces.take<int32_t>(sizes.num_candidate_offsets),
          .size_bytes = pieces.used_bytes()};
}

Workload workload_of(const ModelSpec& spec, const MemoryPlan& memory) {
  Workload workload = workload_of(spec);
  workload.dtype = memory.dtype;
  workload.page_size = memory.page_size;
  workload.limits = memory.limits;
  workload.deterministic = memory.deterministic;
  if (memory.kv_dtype == DType::fp8 || memory.kv_dtype == DType::int8) workload.kv_dtype = memory.kv_dtype;
  return workload;
}

StepMemory carve_step_memory(Workspace& workspace, const ModelSpec& spec, const Backend& backend,
                             const MemoryPlan& memory) {
  const StepLimits& limits = memory.limits;
  const int64_t num_groups = std::ssize(memory.group_windows);
  const StepShape largest{
      .num_tokens = limits.max_tokens, .num_slices = limits.max_slices, .num_samples = limits.max_samples};
  const ListSizes longest{.num_pages = limits.max_slices * num_groups * ceil_div(limits.max_context, memory.page_size),
                          .num_scored_samples = limits.max_samples,
                          .num_scored_prompt_tokens = limits.max_tokens,
                          .num_copies = limits.max_slices * num_groups,
                          .num_candidate_offsets = limits.max_samples + 1};
  const int64_t input_bytes = carve_inputs(nullptr, largest, longest).size_bytes;
  const int64_t edit_bytes = EditUploader::block_bytes(limits.max_samples, spec.vocab_size);
  return {.inputs = workspace.take<std::byte>(input_bytes),
          .input_bytes = input_bytes,
          .edits = workspace.take<std::byte>(edit_bytes),
          .edit_bytes = edit_bytes,
          .positions = workspace.take<int32_t>(limits.max_tokens),
          .slots = workspace.take<int32_t>(num_groups * limits.max_tokens),
          .token_slices = workspace.take<int32_t>(limits.max_tokens),
          .sampled_from = workspace.take<int32_t>(limits.max_samples),
          .sampled = workspace.take<int32_t>(limits.max_samples),
          .scores = workspace.take<TokenScores>(max_scores(limits)),
          .candidates = workspace.take<Candidate>(max_candidates(limits)),
          .draft_logits = workspace.take_matrix(DType::fp32, max_judgements, spec.vocab_size),
          .rows = workspace.take<RowState>(limits.max_slices),
          .activations = carve_activations(workspace, spec, backend.activation_dtype(memory.dtype), limits,
                                           memory.max_adapter_rank),
          .scratch = workspace.take<std::byte>(backend.scratch_bytes(workload_of(spec, memory)))};
}

}  // namespace tessera
