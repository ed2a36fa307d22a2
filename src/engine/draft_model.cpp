// A round's steps run ahead of the host, each on the token that the one before left on the device.
#include "engine/draft_model.h"

#include <algorithm>

namespace tessera {
namespace {

// In one round, for reading prompts. A longer prompt takes several rounds, and so holds up nobody for long.
constexpr int32_t num_extra_steps = 2;

}  // namespace

DraftModel::DraftModel(Runner& runner, const SchedulerOptions& options, int32_t vocab_size)
    : runner_(runner), scheduler_(options), max_context_(options.limits.max_context), vocab_size_(vocab_size) {}

// The copy draws with the sequence's own random numbers, so that like distributions give like tokens.
bool DraftModel::catch_up(const Sequence& sequence, int32_t count) {
  const std::span<const int32_t> tokens = sequence.tokens;
  if (sequence.num_known() + count >= max_context_ || std::ranges::max(tokens) >= vocab_size_) {
    forget(sequence.id);
    return false;
  }
  if (const Sequence* copy = scheduler_.find(sequence.id)) {
    const auto num_same = static_cast<int32_t>(std::ranges::mismatch(tokens, copy->tokens).in1 - tokens.begin());
    scheduler_.truncate(sequence.id, num_same, tokens.subspan(num_same));
    scheduler_.set_paused(sequence.id, false);
    return true;
  }
  scheduler_.add(sequence.id, sequence.tokens,
                 {.sampling = sequence.sampling, .cache_salt = sequence.options->cache_salt});
  return true;
}

std::unordered_map<SequenceId, std::vector<int32_t>> DraftModel::draft(std::span<const Sequence* const> sequences,
                                                                       int32_t count) {
  std::unordered_map<SequenceId, int32_t> num_planned;
  for (const Sequence* sequence : sequences) {
    if (catch_up(*sequence, count)) num_planned[sequence->id] = 0;
  }
  std::unordered_map<SequenceId, std::vector<int32_t>> drafts;
  const auto finish_step = [&] {
    for (const SequenceEvent& event : scheduler_.commit(runner_.wait())) {
      if (event.finish != FinishReason::error) drafts[event.id].push_back(event.token);
    }
  };
  for (int32_t num_steps = 0; num_steps < count + num_extra_steps;) {
    const StepPlan& plan = scheduler_.plan();
    if (plan.empty() && runner_.num_outstanding() == 0) break;
    if (!plan.empty()) {
      runner_.launch(plan);
      ++num_steps;
      for (const Draw& draw : scheduler_.planned_draws()) {
        if (++num_planned[draw.id] >= count) scheduler_.set_paused(draw.id, true);
      }
    }
    if (plan.empty() || runner_.num_outstanding() == Runner::max_outstanding) finish_step();
  }
  while (runner_.num_outstanding() > 0) finish_step();
  for (const auto& each : num_planned) scheduler_.set_paused(each.first, true);
  return drafts;
}

}  // namespace tessera
