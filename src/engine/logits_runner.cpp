// The caller's rows are copied into one fp32 matrix, since edits work in place.
#include "engine/logits_runner.h"

#include <algorithm>

#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"

namespace tessera {

LogitsRunner::LogitsRunner(const Stream& stream, int32_t cpu_threads, const LogitsLimits& limits)
    : stream_(stream),
      backend_(stream.gpu() ? make_cuda_backend(stream) : make_cpu_backend(cpu_threads)),
      limits_(limits) {
  Workspace host_size, device_size;
  carve_exchange(host_size);
  carve_device(device_size);
  host_memory_ = stream.allocate(host_size.used_bytes(), Memory::pinned);
  device_memory_ = stream.allocate(device_size.used_bytes(), stream.gpu() ? Memory::device : Memory::host);
  Workspace host(host_memory_.get()), device(device_memory_.get());
  host_ = carve_exchange(host);
  carve_device(device);
  editor_.emplace(*backend_, edits_, EditUploader::block_bytes(limits.max_samples, limits.vocab_size), 0);
}

LogitsRunner::Exchange LogitsRunner::carve_exchange(Workspace& workspace) const {
  const int32_t max_samples = limits_.max_samples;
  const StepInputs largest =
      carve_inputs(nullptr, {.num_slices = limits_.max_slices, .num_samples = max_samples},
                   {.num_scored_samples = max_samples, .num_candidate_offsets = max_samples + 1});
  return {.rows = workspace.take<LogitRow>(max_samples),
          .inputs = workspace.take<std::byte>(largest.size_bytes),
          .sampled = workspace.take<int32_t>(max_samples),
          .scores = workspace.take<TokenScores>(max_samples),
          .candidates = workspace.take<Candidate>(max_candidates({.max_slices = limits_.max_slices}))};
}

void LogitsRunner::carve_device(Workspace& workspace) {
  device_ = carve_exchange(workspace);
  logits_ = workspace.take_matrix(DType::fp32, limits_.max_samples, limits_.vocab_size);
  draft_logits_ = workspace.take_matrix(DType::fp32, limits_.max_judgements, limits_.vocab_size);
  row_states_ = workspace.take<RowState>(limits_.max_slices);
  edits_ = workspace.take<std::byte>(EditUploader::block_bytes(limits_.max_samples, limits_.vocab_size));
}

// A back end's kernel may overlap the one before it, but not across a copy. So a copy follows each gathering.
StreamEvent LogitsRunner::launch(const StepPlan& plan, std::span<const LogitRow> rows, const RowEdits& edits,
                                 std::span<const Judgement> judgements) {
  num_samples_ = static_cast<int32_t>(plan.samples.size());
  num_scores_ = static_cast<int32_t>(plan.num_top.size());
  num_candidates_ = plan.candidate_offsets.empty() ? 0 : plan.candidate_offsets.back();
  const Matrix logits = logits_.first_rows(num_samples_);
  std::ranges::copy(rows, host_.rows);
  backend_->upload(device_.rows, host_.rows, static_cast<int64_t>(rows.size_bytes()));
  stream_.driver()->gather_logits(device_.rows, logits);
  const StepInputs inputs = upload(plan, judgements);

  editor_->apply(edits, logits, inputs.samples);
  backend_->sample({.logits = logits,
                    .batch = {.num_slices = static_cast<int32_t>(plan.slices.size()),
                              .num_samples = num_samples_,
                              .slices = inputs.slices,
                              .samples = inputs.samples,
                              .rows = row_states_},
                    .out = device_.sampled,
                    .draft_logits = judgements.empty() ? Matrix{} : draft_logits_});
  CandidateLists beams;
  if (num_candidates_ > 0) {
    beams = {inputs.candidate_offsets, device_.candidates};
    backend_->find_candidates({.logits = logits, .out = beams});
  }
  // Scores are of the raw logits.
  if (num_scores_ > 0 && !edits.rows.empty()) stream_.driver()->gather_logits(device_.rows, logits);
  download(host_.sampled, device_.sampled, num_samples_);
  if (num_scores_ > 0) {
    backend_->score({.logits = logits,
                     .num_candidates = limits_.vocab_size,
                     .tokens = device_.sampled,
                     .num_top = inputs.num_top,
                     .out = device_.scores,
                     .beams = beams});
  }
  download(host_.scores, device_.scores, num_scores_);
  download(host_.candidates, device_.candidates, num_candidates_);
  done_ = {};  // the caller may still hold the last one
  stream_.record(done_);
  return done_;
}

StepInputs LogitsRunner::upload(const StepPlan& plan, std::span<const Judgement> judgements) {
  const StepShape shape{.num_slices = static_cast<int32_t>(plan.slices.size()), .num_samples = num_samples_};
  const ListSizes sizes{.num_scored_samples = num_scores_, .num_candidate_offsets = std::ssize(plan.candidate_offsets)};
  const StepInputs host = carve_inputs(host_.inputs, shape, sizes);
  std::ranges::copy(plan.slices, host.slices);
  std::ranges::copy(plan.samples, host.samples);
  std::ranges::copy(plan.num_top, host.num_top);
  std::ranges::copy(plan.candidate_offsets, host.candidate_offsets);
  for (int32_t index = 0; index < std::ssize(judgements); ++index) {
    const Judgement& judgement = judgements[index];
    host.samples[judgement.row] = judging(plan.samples[judgement.row], judgement, index);
    backend_->upload(draft_logits_.row(index), judgement.logits.data(), limits_.vocab_size * size_of(DType::fp32));
  }
  backend_->upload(device_.inputs, host_.inputs, host.size_bytes);
  return carve_inputs(device_.inputs, shape, sizes);
}

StepResult LogitsRunner::wait() {
  done_.synchronize();
  StepResult result;
  result.tokens.assign(host_.sampled, host_.sampled + num_samples_);
  result.scores.assign(host_.scores, host_.scores + num_scores_);
  result.candidates.assign(host_.candidates, host_.candidates + num_candidates_);
  return result;
}

}  // namespace tessera
