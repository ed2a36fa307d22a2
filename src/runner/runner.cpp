// A step is one upload, the page copies, the forward pass, the sampling and one download. Edits and scores
// add to that only in the steps that have them.
#include "runner/runner.h"

#include <algorithm>
#include <span>

namespace tessera {
namespace {

template <class T>
void copy_padded(const std::vector<T>& from, T* to, int32_t padded_size) {
  std::fill(std::copy(from.begin(), from.end(), to), to + padded_size, T{});
}

}  // namespace

Runner::Runner(Backend& backend, const ModelSpec& spec, const Weights& weights, const MemoryPlan& memory,
               const RunnerOptions& options)
    : backend_(backend),
      spec_(spec),
      weights_(weights),
      memory_(memory),
      options_(options),
      num_candidates_(std::min(spec.vocab_size, options.num_token_ids.value_or(spec.vocab_size))),
      workspace_(backend.allocate(memory.workspace_bytes)),
      kv_memory_(backend.allocate(memory.kv_bytes)) {
  const Workload workload = workload_of(spec, memory);
  Workspace pieces(workspace_.get());
  step_ = carve_step_memory(pieces, spec, backend, workload);
  backend.configure(workload, step_.scratch);

  const int64_t layer_bytes = memory.kv_bytes / spec.num_layers;
  for (int32_t layer = 0; layer < spec.num_layers; ++layer) {
    cache_.push_back({kv_memory_.get() + layer * layer_bytes, memory.kv_dtype, memory.num_pages});
  }
  for (Staging& staging : staging_) {
    staging.inputs = backend.allocate_staging(step_.input_bytes);
    staging.sampled = backend.allocate_staging(memory.limits.max_slices * int64_t{sizeof(int32_t)});
    staging.scores = backend.allocate_staging(max_scores(memory.limits) * int64_t{sizeof(TokenScores)});
  }
  edit_staging_ = backend.allocate_staging(step_.edit_bytes);
  backend.mark(edit_marker);
}

void Runner::launch(const StepPlan& plan) {
  launch_forward(plan);
  launch_sampling(plan, {});
}

void Runner::launch_forward(const StepPlan& plan) {
  const StepShape exact = exact_shape(plan);
  const bool padded = memory_.device.is_gpu && exact.num_tokens <= max_graph_tokens;
  upload(plan, padded ? graph_shape(exact, memory_.limits) : exact, staging_[next_slot()]);
  for (const PageCopy& copy : plan.copies) copy_page(copy);

  const auto enqueue = [&] {
    backend_.prepare(batch_);
    forward(backend_, spec_, weights_, step_.activations, cache_, batch_);
  };
  if (padded && options_.graphs) {
    backend_.run_graph({batch_.num_tokens, batch_.num_samples, batch_.single_tokens}, enqueue);
  } else {
    enqueue();
  }
}

void Runner::launch_sampling(const StepPlan& plan, const LogitEdits& edits) {
  const Staging& staging = staging_[next_slot()];
  if (!plan.samples.empty()) {
    edit_logits(edits);
    Matrix logits = step_.activations.logits.first_rows(batch_.num_samples);
    logits.num_columns = num_candidates_;
    backend_.sample({.logits = logits, .batch = batch_, .out = step_.sampled});
    backend_.download(staging.sampled.get(), step_.sampled, staging.num_samples * int64_t{sizeof(int32_t)});
  }
  if (const int64_t num_scores = std::ssize(plan.num_top) + std::ssize(plan.prompt_scoring.tokens); num_scores > 0) {
    score_samples(plan, edits);
    score_prompts(plan);
    backend_.download(staging.scores.get(), step_.scores, num_scores * int64_t{sizeof(TokenScores)});
  }
  backend_.mark(next_slot());
  ++num_launched_;
}

// Nearly always one round. Another waits for the forward pass. Masks come last, so that nothing is added to a ban.
void Runner::edit_logits(const LogitEdits& edits) {
  const Matrix logits = step_.activations.logits.first_rows(batch_.num_samples);
  std::span<const LogitDelta> deltas = edits.deltas;
  for (bool done = deltas.empty() && edits.masks.empty(); !done;) {
    const auto num_deltas = static_cast<int32_t>(std::min(std::ssize(deltas), max_deltas_at_once(memory_.limits)));
    done = num_deltas == std::ssize(deltas);
    const int32_t num_masks = done ? static_cast<int32_t>(edits.masked_rows.size()) : 0;

    backend_.wait(edit_marker);
    const EditInputs host = carve_edits(edit_staging_.get(), num_deltas, num_masks, spec_.vocab_size);
    std::ranges::copy(deltas.first(num_deltas), host.deltas);
    if (num_masks > 0) {
      std::ranges::copy(edits.masked_rows, host.masked_rows);
      std::ranges::copy(edits.masks, host.masks);
    }
    backend_.upload(step_.edits, edit_staging_.get(), host.size_bytes);
    backend_.mark(edit_marker);

    const EditInputs device = carve_edits(step_.edits, num_deltas, num_masks, spec_.vocab_size);
    if (num_deltas > 0) backend_.add_to_logits({.logits = logits, .deltas = device.deltas, .num_deltas = num_deltas});
    if (num_masks > 0) {
      backend_.mask_logits(
          {.logits = logits, .rows = device.masked_rows, .masks = device.masks, .num_masks = num_masks});
    }
    deltas = deltas.subspan(num_deltas);
  }
}

// Scores are of the raw logits. Few steps both edit and score a row, so those compute it again and no copy is kept.
void Runner::score_samples(const StepPlan& plan, const LogitEdits& edits) {
  if (plan.num_top.empty()) return;
  const auto is_scored = [&](int32_t row) { return plan.num_top[row] != unscored; };
  if (std::ranges::any_of(edits.masked_rows, is_scored) ||
      std::ranges::any_of(edits.deltas, is_scored, &LogitDelta::row)) {
    compute_logits(backend_, weights_, step_.activations, batch_, batch_.sampled_from, batch_.num_samples);
  }
  backend_.score({.logits = step_.activations.logits.first_rows(static_cast<int32_t>(plan.num_top.size())),
                  .num_candidates = num_candidates_,
                  .tokens = step_.sampled,
                  .num_top = inputs_.num_top,
                  .out = step_.scores});
}

// As many tokens at a time as there are rows of logits, which sampling has finished with.
void Runner::score_prompts(const StepPlan& plan) {
  const auto num_tokens = static_cast<int32_t>(plan.prompt_scoring.tokens.size());
  for (int32_t first = 0; first < num_tokens; first += memory_.limits.max_slices) {
    const int32_t count = std::min(num_tokens - first, memory_.limits.max_slices);
    compute_logits(backend_, weights_, step_.activations, batch_, inputs_.prompt_from + first, count);
    backend_.score({.logits = step_.activations.logits.first_rows(count),
                    .num_candidates = num_candidates_,
                    .tokens = inputs_.prompt_tokens + first,
                    .num_top = inputs_.prompt_num_top + first,
                    .out = step_.scores + plan.num_top.size() + first});
  }
}

StepResult Runner::wait() {
  const int slot = static_cast<int>(num_finished_++ % max_outstanding);
  backend_.wait(slot);
  const Staging& staging = staging_[slot];
  const auto* tokens = reinterpret_cast<const int32_t*>(staging.sampled.get());
  const auto* scores = reinterpret_cast<const TokenScores*>(staging.scores.get());
  const TokenScores* prompt_scores = scores + staging.sizes.num_scored_samples;
  return {.tokens = {tokens, tokens + staging.num_samples},
          .scores = {scores, prompt_scores},
          .prompt_scores = {prompt_scores, prompt_scores + staging.sizes.num_scored_prompt_tokens}};
}

std::vector<float> Runner::read_logits() {
  const int64_t num_rows = staging_[(num_launched_ + max_outstanding - 1) % max_outstanding].num_samples;
  std::vector<float> logits(num_rows * spec_.vocab_size);
  for (int64_t row = 0; row < num_rows; ++row) {
    backend_.download(&logits[row * spec_.vocab_size], step_.activations.logits.row(row),
                      spec_.vocab_size * int64_t{sizeof(float)});
  }
  return logits;
}

// Steps share one input block on the device: the upload is ordered after the step before it.
void Runner::upload(const StepPlan& plan, const StepShape& shape, Staging& staging) {
  staging.num_samples = static_cast<int32_t>(plan.samples.size());
  staging.sizes = {.num_pages = std::ssize(plan.pages),
                   .num_scored_samples = std::ssize(plan.num_top),
                   .num_scored_prompt_tokens = std::ssize(plan.prompt_scoring.tokens)};
  const StepInputs host = carve_inputs(staging.inputs.get(), shape, staging.sizes);
  copy_padded(plan.slices, host.slices, shape.num_slices);
  copy_padded(plan.samples, host.samples, shape.num_samples);
  copy_padded(plan.tokens, host.tokens, shape.num_tokens);
  std::ranges::copy(plan.pages, host.pages);
  std::ranges::copy(plan.num_top, host.num_top);
  std::ranges::copy(plan.prompt_scoring.from, host.prompt_from);
  std::ranges::copy(plan.prompt_scoring.tokens, host.prompt_tokens);
  std::ranges::copy(plan.prompt_scoring.num_top, host.prompt_num_top);
  backend_.upload(step_.inputs, staging.inputs.get(), host.size_bytes);

  inputs_ = carve_inputs(step_.inputs, shape, staging.sizes);
  batch_ = {.num_tokens = shape.num_tokens,
            .num_slices = shape.num_slices,
            .num_samples = shape.num_samples,
            .page_size = memory_.page_size,
            .single_tokens = shape.single_tokens,
            .slices = inputs_.slices,
            .samples = inputs_.samples,
            .tokens = inputs_.tokens,
            .pages = inputs_.pages,
            .positions = step_.positions,
            .slots = step_.slots,
            .sampled_from = step_.sampled_from,
            .rows = step_.rows,
            .token_slices = step_.token_slices};
}

void Runner::copy_page(const PageCopy& copy) {
  const int64_t page_bytes = kv_page_bytes(spec_.heads, memory_.page_size, memory_.kv_dtype);
  for (const KvLayer& layer : cache_) {
    auto* pages = static_cast<std::byte*>(layer.data);
    backend_.copy(pages + copy.to * page_bytes, pages + copy.from * page_bytes, page_bytes);
  }
}

}  // namespace tessera
