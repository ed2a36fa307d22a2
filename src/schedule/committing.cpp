// Takes a step's results: appends its tokens, keeps the drafts that they confirm, and decides which sequences end.
#include <algorithm>
#include <cmath>
#include <utility>

#include "schedule/scheduler.h"

namespace tessera {
namespace {

bool is_finite(const TokenScores& scores) { return std::isfinite(scores.logprob); }

bool is_sound(const SequenceEvent& event) {
  return event.token != non_finite_token && (!event.scores || is_finite(*event.scores)) &&
         (!event.prompt || std::ranges::all_of(event.prompt->scores, is_finite));
}

bool has_stopped(const Sequence& sequence) {
  const SequenceOptions& options = *sequence.options;
  const auto output = std::span(sequence.tokens).subspan(sequence.num_prompt_tokens);
  const auto ends_output = [&](const std::vector<int32_t>& stop) {
    return stop.size() <= output.size() && std::ranges::equal(stop, output.last(stop.size()));
  };
  return std::ranges::binary_search(options.stop_tokens, output.back()) ||
         (std::ssize(output) >= options.min_tokens && std::ranges::any_of(options.stop_sequences, ends_output));
}

}  // namespace

std::vector<SequenceEvent>& Scheduler::commit(StepResult result) {
  const OutstandingStep step = std::move(outstanding_.front());
  outstanding_.pop_front();
  for (const int32_t page : step.pages_to_release) pages_.release(page);
  free_rows_.insert(free_rows_.end(), step.rows_to_release.begin(), step.rows_to_release.end());

  commit_prompt_scores(step, result);
  events_.clear();
  for (const Draw& draw : step.draws) {
    if (const auto sequence = find_valid(draw.id, step)) commit_draw(*sequence, draw, step, result);
  }
  return events_;
}

// The sequence, unless what the step computed for it is to be dropped.
std::optional<Scheduler::Queue::iterator> Scheduler::find_valid(SequenceId id, const OutstandingStep& step) const {
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || step.index < found->second->first_valid_step) return std::nullopt;
  return found->second;
}

void Scheduler::commit_prompt_scores(const OutstandingStep& step, const StepResult& result) {
  std::span<const TokenScores> scores = result.prompt_scores;
  std::span<const std::vector<float>> logits = result.prompt_logits;
  for (const auto& [id, count, wants_logits] : step.scored) {
    const int32_t num_rows = wants_logits ? count : 0;
    if (const auto sequence = find_valid(id, step)) {
      PromptResults& prompt = *(*sequence)->prompt;
      prompt.scores.insert(prompt.scores.end(), scores.begin(), scores.begin() + count);
      for (const auto& row : logits.first(num_rows)) prompt.logits.insert(prompt.logits.end(), row.begin(), row.end());
    }
    scores = scores.subspan(count);
    logits = logits.subspan(num_rows);
  }
}

// Each row was sampled as if it were the only one, so a row counts if the tokens before it are the drafts.
void Scheduler::commit_draw(Queue::iterator sequence, const Draw& draw, const OutstandingStep& step,
                            StepResult& result) {
  --sequence->num_pending;
  counters_.num_draft_tokens += std::ssize(draw.drafts);
  for (int32_t index = 0;; ++index) {
    SequenceEvent event = read_row(*sequence, draw.first_row + index, step, result);
    if (!is_sound(event)) {
      if (sequence->has_unproven_pages) {
        retry_alone(sequence);
        return;
      }
      event = {.id = event.id,
               .token = non_finite_token,
               .finish = FinishReason::error,
               .num_cached_tokens = event.num_cached_tokens};
      for (const Follower& follower : sequence->followers) {
        events_.emplace_back(event).id = follower.id;
        by_id_.erase(follower.id);
      }
    } else {
      settle(*sequence);
      sequence->prompt = nullptr;
      if (sequence->options->max_tokens == 0) {
        event.token = no_token;
        event.scores.reset();
        event.finish = FinishReason::length;
      } else if (sequence->is_beam()) {
        event.token = no_token;
        sequence->awaits_branch = true;
        ++counters_.num_generated_tokens;
      } else {
        event.finish = append(*sequence, event.token);
      }
    }
    if (index < std::ssize(draw.drafts)) {
      event.verdict = event.token == draw.drafts[index] ? Verdict::accepted : Verdict::rejected;
      counters_.num_accepted_draft_tokens += event.verdict == Verdict::accepted ? 1 : 0;
    }
    const SequenceEvent& added = events_.emplace_back(std::move(event));
    if (added.finish != FinishReason::none) {
      remove(sequence);
      return;
    }
    if (added.verdict != Verdict::accepted) break;
  }
  if (!draw.drafts.empty()) rewind(*sequence, sequence->num_settled);
}

SequenceEvent Scheduler::read_row(const Sequence& sequence, int32_t row, const OutstandingStep& step,
                                  StepResult& result) const {
  SequenceEvent event{.id = sequence.id,
                      .token = result.tokens[row],
                      .num_cached_tokens = *sequence.num_cached_tokens,
                      .prompt = sequence.prompt};
  if (sequence.options->num_top != unscored) event.scores = result.scores[row];
  if (sequence.is_beam()) {
    const auto candidates = result.candidates.begin();
    event.candidates.assign(candidates + step.candidate_offsets[row], candidates + step.candidate_offsets[row + 1]);
  }
  const auto wanted = std::ranges::lower_bound(step.wanted_logits, row);
  if (wanted != step.wanted_logits.end() && *wanted == row) {
    event.logits = std::move(result.logits[wanted - step.wanted_logits.begin()]);
  }
  return event;
}

// A NaN spreads to the earlier slots of its step, so this one may have come from a wrong draft, or from another prompt
// that began alike.
void Scheduler::retry_alone(Queue::iterator sequence) {
  pages_.evict(sequence->table);
  if (sequence->prompt) sequence->prompt = std::make_shared<PromptResults>();
  sequence->stands_alone = true;
  requeue(sequence);
}

// A NaN in a sequence's keys or values reaches its logits, unless windows hide it. So finite logits vouch for its
// pages, and only then may the prefix cache or a fork have them.
void Scheduler::settle(Sequence& sequence) {
  sequence.num_settled = sequence.num_known();
  if (options_.prefix_cache) pages_.enter(sequence.table, sequence.tokens, sequence.salt);
  // Each computes the prompt's last token again, to draw from its logits.
  for (const Follower& follower : std::exchange(sequence.followers, {})) {
    fork(sequence.id, follower.id, follower.sampling);
    truncate(follower.id, sequence.num_prompt_tokens);
  }
}

FinishReason Scheduler::append(Sequence& sequence, int32_t token) {
  sequence.tokens.push_back(token);
  ++counters_.num_generated_tokens;
  if (has_stopped(sequence)) return FinishReason::stop;
  return sequence.num_known() == sequence.max_length ? FinishReason::length : FinishReason::none;
}

}  // namespace tessera
