// A step is one upload, the page copies, the forward pass, the sampling and one download. Edits, scores
// and beams add to that only in the steps that have them.
#include "runner/runner.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tessera {
namespace {

template <class T>
int64_t bytes_of(int64_t count) {
  return count * int64_t{sizeof(T)};
}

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
      num_token_ids_(std::min(spec.vocab_size, options.num_token_ids.value_or(spec.vocab_size))),
      workspace_(backend.allocate(memory.workspace_bytes)),
      kv_memory_(backend.allocate_cache(memory.kv_bytes)) {
  Workspace pieces(workspace_.get());
  step_ = carve_step_memory(pieces, spec, backend, memory);
  step_.activations.exchange.collectives = options.collectives;
  backend.configure(workload_of(spec, memory), step_.scratch);

  for (const auto& [group, index] : memory.layer_places) {
    cache_.push_back({.data = kv_memory_.get() + index * (memory.kv_bytes / memory.layers_per_group),
                      .dtype = memory.kv_dtype,
                      .num_pages = memory.num_pages,
                      .group = group});
  }
  for (Staging& staging : staging_) {
    staging.inputs = backend.allocate_staging(step_.input_bytes);
    staging.sampled = backend.allocate_staging(bytes_of<int32_t>(memory.limits.max_samples));
    staging.scores = backend.allocate_staging(bytes_of<TokenScores>(max_scores(memory.limits)));
    staging.candidates = backend.allocate_staging(bytes_of<Candidate>(max_candidates(memory.limits)));
  }
  editor_.emplace(backend, step_.edits, step_.edit_bytes, edit_marker);
}

void Runner::launch(const StepPlan& plan) {
  launch_forward(plan);
  launch_sampling(plan, {});
}

void Runner::launch_forward(const StepPlan& plan) {
  const StepShape exact = exact_shape(plan);
  const bool padded = memory_.device.is_gpu && exact.num_tokens <= max_graph_tokens;
  upload(plan, padded ? graph_shape(exact, memory_.limits) : exact, staging_[next_slot()]);
  if (!plan.copies.empty()) {
    backend_.copy_pages({.first_cache = kv_memory_.get(),
                         .num_caches = memory_.layers_per_group,
                         .cache_stride_bytes = memory_.kv_bytes / memory_.layers_per_group,
                         .page_bytes = kv_page_bytes(spec_.heads, memory_.page_size, memory_.kv_dtype),
                         .pairs = reinterpret_cast<const int32_t*>(inputs_.copies),
                         .num_copies = static_cast<int32_t>(plan.copies.size())});
  }

  const bool is_adapted =
      std::ranges::any_of(plan.slices, [](const Slice& each) { return each.adapter != no_adapter; });
  const StepAdapters adapters = options_.adapters != nullptr ? options_.adapters->for_step(is_adapted) : StepAdapters{};
  last_mlp_ = plan.prompt_scoring.tokens.empty() ? cheapest_last_mlp(spec_, batch_, adapters) : LastMlp::all_tokens;
  const auto enqueue = [&] {
    backend_.prepare(batch_);
    forward(backend_, spec_, weights_, step_.activations, cache_, batch_, adapters, last_mlp_);
  };
  if (padded && options_.graphs) {
    const int32_t variant = (is_adapted ? 1 : 0) + (last_mlp_ == LastMlp::samples ? 2 : 0);
    backend_.run_graph({batch_.num_tokens, batch_.num_samples, batch_.single_tokens, variant}, enqueue);
  } else {
    enqueue();
  }
}

void Runner::launch_sampling(const StepPlan& plan, const RowEdits& edits, std::span<const Judgement> judgements) {
  if (spec_.world.is_last_stage()) sample(plan, edits, judgements);
  backend_.mark(next_slot());
  ++num_launched_;
}

void Runner::sample(const StepPlan& plan, const RowEdits& edits, std::span<const Judgement> judgements) {
  Staging& staging = staging_[next_slot()];
  for (const int32_t row : plan.wanted_logits) staging.raw.logits.push_back(download_logits(row));
  if (!plan.samples.empty()) {
    Matrix logits = step_.activations.logits.first_rows(batch_.num_samples);
    upload_judgements(plan, judgements);
    editor_->apply(edits, logits, inputs_.samples);
    logits.num_columns = num_token_ids_;
    backend_.sample({.logits = logits,
                     .batch = batch_,
                     .out = step_.sampled,
                     .draft_logits = judgements.empty() ? Matrix{} : step_.draft_logits});
    backend_.download(staging.sampled.get(), step_.sampled, bytes_of<int32_t>(staging.num_samples));
    if (staging.num_candidates > 0) {
      backend_.find_candidates(
          {.logits = logits.first_rows(staging.num_samples), .out = {inputs_.candidate_offsets, step_.candidates}});
    }
  }
  if (const int64_t num_scores = std::ssize(plan.num_top) + std::ssize(plan.prompt_scoring.tokens); num_scores > 0) {
    score_samples(plan, edits);
    score_prompts(plan, staging);
    backend_.download(staging.scores.get(), step_.scores, bytes_of<TokenScores>(num_scores));
  }
  if (staging.num_candidates > 0) {
    backend_.download(staging.candidates.get(), step_.candidates, bytes_of<Candidate>(staging.num_candidates));
  }
}

// These are rare, so they have no staging memory and may wait for the forward pass.
void Runner::upload_judgements(const StepPlan& plan, std::span<const Judgement> judgements) {
  for (int32_t index = 0; index < std::ssize(judgements); ++index) {
    const Judgement& judgement = judgements[index];
    const SampleRow sample = judging(plan.samples[judgement.row], judgement, index);
    backend_.upload(inputs_.samples + judgement.row, &sample, sizeof sample);
    backend_.upload(step_.draft_logits.row(index), judgement.logits.data(), bytes_of<float>(spec_.vocab_size));
  }
}

// Scores are of the raw logits. Few steps both edit and score a row, so those compute it again and no copy is kept.
void Runner::score_samples(const StepPlan& plan, const RowEdits& edits) {
  if (plan.num_top.empty()) return;
  if (std::ranges::any_of(edits.rows, [&](const RowEdit& edit) { return plan.num_top[edit.row] != unscored; })) {
    compute_logits(backend_, weights_, step_.activations, batch_, batch_.sampled_from, batch_.num_samples, last_mlp_);
  }
  backend_.score({.logits = step_.activations.logits.first_rows(static_cast<int32_t>(plan.num_top.size())),
                  .num_candidates = num_token_ids_,
                  .tokens = step_.sampled,
                  .num_top = inputs_.num_top,
                  .out = step_.scores,
                  .beams = plan.candidate_offsets.empty()
                               ? CandidateLists{}
                               : CandidateLists{inputs_.candidate_offsets, step_.candidates}});
}

// As many tokens at a time as there are rows of logits, which sampling has finished with.
void Runner::score_prompts(const StepPlan& plan, Staging& staging) {
  const PromptScoring& scoring = plan.prompt_scoring;
  const auto num_tokens = static_cast<int32_t>(scoring.tokens.size());
  auto wanted = scoring.wanted_logits.begin();
  for (int32_t first = 0; first < num_tokens; first += memory_.limits.max_samples) {
    const int32_t count = std::min(num_tokens - first, memory_.limits.max_samples);
    compute_logits(backend_, weights_, step_.activations, batch_, inputs_.prompt_from + first, count);
    backend_.score({.logits = step_.activations.logits.first_rows(count),
                    .num_candidates = num_token_ids_,
                    .tokens = inputs_.prompt_tokens + first,
                    .num_top = inputs_.prompt_num_top + first,
                    .out = step_.scores + plan.num_top.size() + first});
    for (; wanted != scoring.wanted_logits.end() && *wanted < first + count; ++wanted) {
      staging.raw.prompt_logits.push_back(download_logits(*wanted - first));
    }
  }
}

// Waits for them.
std::vector<float> Runner::download_logits(int32_t row) {
  std::vector<float> logits(spec_.vocab_size);
  backend_.download(logits.data(), step_.activations.logits.row(row), bytes_of<float>(spec_.vocab_size));
  return logits;
}

StepResult Runner::wait() {
  const int slot = static_cast<int>(num_finished_++ % max_outstanding);
  backend_.wait(slot);
  if (!spec_.world.is_last_stage()) return {};
  Staging& staging = staging_[slot];
  const auto* tokens = reinterpret_cast<const int32_t*>(staging.sampled.get());
  const auto* scores = reinterpret_cast<const TokenScores*>(staging.scores.get());
  const TokenScores* prompt_scores = scores + staging.sizes.num_scored_samples;
  const auto* candidates = reinterpret_cast<const Candidate*>(staging.candidates.get());
  StepResult result = std::exchange(staging.raw, {});
  result.tokens.assign(tokens, tokens + staging.num_samples);
  result.scores.assign(scores, prompt_scores);
  result.prompt_scores.assign(prompt_scores, prompt_scores + staging.sizes.num_scored_prompt_tokens);
  result.candidates.assign(candidates, candidates + staging.num_candidates);
  return result;
}

std::vector<float> Runner::read_logits() {
  const int32_t num_rows = staging_[(num_launched_ + max_outstanding - 1) % max_outstanding].num_samples;
  std::vector<float> logits;
  for (int32_t row = 0; row < num_rows; ++row) std::ranges::copy(download_logits(row), std::back_inserter(logits));
  return logits;
}

// Steps share one input block on the device: the upload is ordered after the step before it.
void Runner::upload(const StepPlan& plan, const StepShape& shape, Staging& staging) {
  staging.num_samples = static_cast<int32_t>(plan.samples.size());
  staging.sizes = {.num_pages = std::ssize(plan.pages),
                   .num_scored_samples = std::ssize(plan.num_top),
                   .num_scored_prompt_tokens = std::ssize(plan.prompt_scoring.tokens),
                   .num_copies = std::ssize(plan.copies),
                   .num_candidate_offsets = std::ssize(plan.candidate_offsets)};
  staging.num_candidates = plan.candidate_offsets.empty() ? 0 : plan.candidate_offsets.back();
  const StepInputs host = carve_inputs(staging.inputs.get(), shape, staging.sizes);
  copy_padded(plan.slices, host.slices, shape.num_slices);
  copy_padded(plan.samples, host.samples, shape.num_samples);
  copy_padded(plan.tokens, host.tokens, shape.num_tokens);
  std::ranges::copy(plan.pages, host.pages);
  std::ranges::copy(plan.num_top, host.num_top);
  std::ranges::copy(plan.prompt_scoring.from, host.prompt_from);
  // A virtual token has no logit. Nobody is shown its score.
  std::ranges::transform(plan.prompt_scoring.tokens, host.prompt_tokens,
                         [this](int32_t token) { return token < spec_.vocab_size ? token : 0; });
  std::ranges::copy(plan.prompt_scoring.num_top, host.prompt_num_top);
  std::ranges::copy(plan.copies, host.copies);
  std::ranges::copy(plan.candidate_offsets, host.candidate_offsets);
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
            .num_page_groups = static_cast<int32_t>(memory_.group_windows.size()),
            .token_slices = step_.token_slices};
}

}  // namespace tessera
