// A choice draws only when it has no job, so its masks are never stale.
#include "engine/constraints.h"

#include <algorithm>
#include <utility>

namespace tessera {

Constraints::Constraints(Scheduler& scheduler, int32_t vocab_size, std::function<void()> wake)
    : scheduler_(scheduler), num_mask_words_(ceil_div(vocab_size, 32)), workers_(num_mask_words_, std::move(wake)) {}

MaskJob& Constraints::new_job(SequenceId id) {
  Choice& choice = choices_.at(id);
  ++choice.num_jobs;
  return unposted_.emplace_back(MaskJob{.id = id, .constraint = choice.constraint});
}

void Constraints::add(SequenceId id, std::unique_ptr<TokenConstraint> constraint) {
  choices_[id].constraint = std::move(constraint);
  new_job(id);
}

// A step's tokens for one choice come one after another, and share a job.
void Constraints::follow(SequenceId id, Event event) {
  MaskJob& job = !unposted_.empty() && unposted_.back().id == id ? unposted_.back() : new_job(id);
  if (event.token) job.tokens.push_back(*event.token);
  job.wants_masks = event.finish == FinishReason::none;
  choices_.at(id).unconfirmed.push_back(std::move(event));
}

void Constraints::look_ahead(const Draw& draw) {
  MaskJob& job = new_job(draw.id);
  job.tokens = draw.drafts;
  job.are_drafts = true;
}

void Constraints::remove(SequenceId id) {
  const auto choice = choices_.find(id);
  if (choice == choices_.end()) return;
  if (choice->second.num_jobs > 0) workers_.withdraw(id);
  choices_.erase(choice);
}

std::vector<Event> Constraints::collect(std::span<const Draw> draws, Clock::time_point deadline) {
  const auto is_ready = [this](const Draw& draw) {
    const auto choice = choices_.find(draw.id);
    return choice == choices_.end() || choice->second.num_jobs == 0;
  };
  std::vector<Event> released;
  for (Clock::time_point until;; until = deadline) {
    for (MaskJob& job : workers_.take(until)) take(job, released);
    while (!draws.empty() && is_ready(draws.front())) draws = draws.subspan(1);
    if (draws.empty() || Clock::now() >= deadline) return released;
  }
}

void Constraints::take(MaskJob& job, std::vector<Event>& released) {
  const auto found = choices_.find(job.id);
  if (found == choices_.end()) return;
  Choice& choice = found->second;
  if (--choice.num_jobs == 0) scheduler_.set_paused(job.id, false);

  bool has_ended = false;
  if (job.are_drafts) {
    choice.masks.resize(num_mask_words_);
    choice.masks.insert(choice.masks.end(), job.masks.begin(), job.masks.end());
  } else {
    choice.masks = std::move(job.masks);
    std::vector<Event> events = std::exchange(choice.unconfirmed, {});
    if (job.is_finished || job.error) events.resize(job.num_accepted);
    if (job.is_finished) events.back().finish = FinishReason::stop;
    has_ended = !events.empty() && events.back().finish != FinishReason::none;
    std::ranges::move(events, std::back_inserter(released));
  }
  if (job.error && !has_ended) {
    released.push_back({.request = request_of(job.id),
                        .choice = index_of(job.id),
                        .finish = FinishReason::error,
                        .time = Clock::now(),
                        .error = std::move(*job.error),
                        .constraint_failed = true});
  }
  if (job.error || has_ended) remove(job.id);
}

bool Constraints::postpone_if_late(SequenceId id) {
  const auto choice = choices_.find(id);
  if (choice == choices_.end() || choice->second.num_jobs == 0) return false;
  scheduler_.drop_samples(id);
  scheduler_.set_paused(id, true);
  return true;
}

// Rows after a forbidden draft get nothing, since they will not count.
void Constraints::add_edits(const Draw& draw, const RowEdits& own, RowEdits& edits) const {
  const std::span<const uint32_t> masks = choices_.at(draw.id).masks;
  const int64_t num_rows = std::min(std::ssize(masks) / num_mask_words_, std::ssize(draw.drafts) + 1);
  auto next = own.rows.begin();
  for (int32_t index = 0; index < num_rows; ++index) {
    const int32_t row = draw.first_row + index;
    RowEdit& edit = edits.rows.emplace_back(next != own.rows.end() && next->row == row ? *next++ : RowEdit{.row = row});
    const auto words = own.words.begin() + std::exchange(edit.first_word, static_cast<int32_t>(edits.words.size()));
    edits.words.insert(edits.words.end(), words, words + edit.num_words());
    const auto mask = masks.subspan(index * num_mask_words_, num_mask_words_);
    edits.words.insert(edits.words.end(), mask.begin(), mask.end());
    edit.num_mask_words = num_mask_words_;
  }
}

}  // namespace tessera
