// Pads steps to graph shapes, and carves the workspace.
#include "runner/step_memory.h"

#include <algorithm>

namespace tessera {
namespace {

int32_t padded_tokens(int32_t count) { return count <= 8 ? 8 : round_up(count, count <= 64 ? 16 : 32); }

// The head streams its weights whatever the rows, so coarse buckets cost little and keep the graphs few.
int32_t padded_samples(int32_t count, int32_t num_slices) {
  for (const int32_t bucket : {0, 8, 64}) {
    if (count <= bucket) return std::min(bucket, num_slices);
  }
  return num_slices;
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
          .num_samples = exact.single_tokens ? num_slices : padded_samples(exact.num_samples, num_slices),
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
          .size_bytes = pieces.used_bytes()};
}

EditInputs carve_edits(std::byte* block, int64_t num_deltas, int64_t num_masks, int32_t vocab_size) {
  Workspace pieces(block);
  return {.deltas = pieces.take<LogitDelta>(num_deltas),
          .masked_rows = pieces.take<int32_t>(num_masks),
          .masks = pieces.take<uint32_t>(num_masks * ceil_div(vocab_size, 32)),
          .size_bytes = pieces.used_bytes()};
}

Workload workload_of(const ModelSpec& spec, const MemoryPlan& memory) {
  return {.dtype = memory.dtype,
          .heads = spec.heads,
          .width = spec.width,
          .page_size = memory.page_size,
          .limits = memory.limits,
          .vocab_size = spec.vocab_size,
          .max_linear_inputs = std::max({spec.width, spec.mlp_width, spec.heads.num_query * spec.heads.size})};
}

StepMemory carve_step_memory(Workspace& workspace, const ModelSpec& spec, const Backend& backend,
                             const Workload& workload) {
  const StepLimits& limits = workload.limits;
  const StepShape largest{
      .num_tokens = limits.max_tokens, .num_slices = limits.max_slices, .num_samples = limits.max_slices};
  const int64_t max_pages = limits.max_slices * ceil_div<int64_t>(limits.max_context, workload.page_size);
  const int64_t input_bytes =
      carve_inputs(nullptr, largest, {max_pages, limits.max_slices, limits.max_tokens}).size_bytes;
  const int64_t edit_bytes =
      carve_edits(nullptr, max_deltas_at_once(limits), limits.max_slices, spec.vocab_size).size_bytes;
  return {.inputs = workspace.take<std::byte>(input_bytes),
          .input_bytes = input_bytes,
          .edits = workspace.take<std::byte>(edit_bytes),
          .edit_bytes = edit_bytes,
          .positions = workspace.take<int32_t>(limits.max_tokens),
          .slots = workspace.take<int32_t>(limits.max_tokens),
          .token_slices = workspace.take<int32_t>(limits.max_tokens),
          .sampled_from = workspace.take<int32_t>(limits.max_slices),
          .sampled = workspace.take<int32_t>(limits.max_slices),
          .scores = workspace.take<TokenScores>(max_scores(limits)),
          .rows = workspace.take<RowState>(limits.max_slices),
          .activations = carve_activations(workspace, spec, backend.activation_dtype(workload.dtype), limits),
          .scratch = workspace.take<std::byte>(backend.scratch_bytes(workload))};
}

}  // namespace tessera
