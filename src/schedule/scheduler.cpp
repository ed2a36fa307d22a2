// How sequences come, fork, go back and leave. Steps are made in planning.cpp and retired in committing.cpp.
#include "schedule/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tessera {

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      pages_(options.layout, options.num_pages, options.hash_mask),
      free_rows_(options.limits.max_slices) {
  std::iota(free_rows_.rbegin(), free_rows_.rend(), 0);
}

void Scheduler::add(SequenceId id, std::vector<int32_t> prompt, SequenceOptions options, int32_t num_choices) {
  const auto size = static_cast<int32_t>(prompt.size());
  // A token is sampled even if none is wanted: its logits show whether the prompt's pages are sound.
  const int32_t max_length = size + std::max(1, std::min(options.max_tokens, options_.limits.max_context - size));
  std::ranges::sort(options.stop_tokens);
  const SampleRow sampling = options.sampling;
  const auto sequence =
      waiting_.insert(waiting_.end(), {.id = id,
                                       .options = std::make_shared<const SequenceOptions>(std::move(options)),
                                       .sampling = sampling,
                                       .tokens = std::move(prompt),
                                       .num_prompt_tokens = size,
                                       .max_length = max_length,
                                       .first_valid_step = counters_.num_steps});
  if (sequence->options->num_prompt_top != unscored) sequence->prompt = std::make_shared<PromptResults>();
  by_id_[id] = sequence;
  for (int32_t choice = 1; choice < num_choices; ++choice) {
    sequence->followers.push_back({id + choice, sampling});
    sequence->followers.back().sampling.choice += choice;
    by_id_[id + choice] = sequence;
  }
}

bool Scheduler::cancel(SequenceId id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return false;
  Sequence& sequence = *found->second;
  if (sequence.followers.empty()) {
    remove(found->second);
    return true;
  }
  if (sequence.id == id) {  // a follower takes its place
    drop_samples(id);
    sequence.id = sequence.followers.front().id;
    sequence.sampling = sequence.followers.front().sampling;
    sequence.is_paused = false;
  }
  std::erase_if(sequence.followers, [&](const Follower& each) { return each.id == id || each.id == sequence.id; });
  by_id_.erase(found);
  return true;
}

void Scheduler::fork(SequenceId parent_id, SequenceId child_id, const SampleRow& sampling) {
  const auto child = make_child(by_id_.at(parent_id));
  child->id = child_id;
  child->sampling = sampling;
  by_id_[child_id] = child;
}

// It is as old as its parent, so that a request's beams are served and preempted side by side.
Scheduler::Queue::iterator Scheduler::make_child(Queue::iterator parent) {
  Sequence child{.options = parent->options,
                 .sampling = parent->sampling,
                 .tokens = parent->tokens,
                 .num_prompt_tokens = parent->num_prompt_tokens,
                 .max_length = parent->max_length,
                 .num_cached_tokens = parent->num_cached_tokens,
                 .prompt = parent->prompt,
                 .has_unproven_pages = parent->has_unproven_pages,
                 .is_long = parent->is_long,
                 .salt = parent->salt,
                 .first_valid_step = counters_.num_steps};
  if (parent->lacks_prompt_scores()) child.prompt = std::make_shared<PromptResults>(*parent->prompt);
  if (child.prompt) child.num_scored = child.num_scores();
  if (parent->num_settled == 0 || free_rows_.empty() || !can_resume(*parent, parent->num_settled)) {
    return waiting_.insert(waiting_.begin(), std::move(child));
  }
  child.row = free_rows_.back();
  free_rows_.pop_back();
  child.num_computed = child.num_settled = parent->num_settled;
  child.table = pages_.start_of(parent->table, parent->num_settled);
  pages_.hold(child.table);
  const auto place = std::find_if(std::next(parent), running_.end(),
                                  [&](const Sequence& each) { return each.options != parent->options; });
  return running_.insert(place, std::move(child));
}

void Scheduler::truncate(SequenceId id, int32_t num_tokens, std::span<const int32_t> more) {
  const auto sequence = by_id_.at(id);
  sequence->tokens.resize(num_tokens);
  sequence->tokens.insert(sequence->tokens.end(), more.begin(), more.end());
  sequence->awaits_branch = false;
  go_back(sequence, std::min({sequence->num_computed, num_tokens, sequence->num_skippable()}));
}

// A parent becomes its first child, so only the others cost a row and the copy of a page.
void Scheduler::branch(SequenceId first_id, int32_t num_beams, std::span<const Continuation> next) {
  std::vector<Queue::iterator> parents(num_beams);
  for (int32_t beam = 0; beam < num_beams; ++beam) {
    if (std::ranges::find(next, beam, &Continuation::parent) == next.end()) {
      cancel(first_id + beam);
    } else {
      parents[beam] = by_id_.extract(first_id + beam).mapped();
    }
  }
  std::vector<bool> is_taken(num_beams);
  SequenceId id = first_id;
  for (const auto& [parent, token] : next) {
    const auto child = is_taken[parent] ? make_child(parents[parent]) : parents[parent];
    is_taken[parent] = true;
    child->id = id;
    by_id_[id++] = child;
  }
  id = first_id;
  for (const Continuation& each : next) {
    truncate(id, by_id_.at(id)->num_known(), {&each.token, 1});
    ++id;
  }
}

const Sequence* Scheduler::find(SequenceId id) const {
  const auto found = by_id_.find(id);
  return found != by_id_.end() && found->second->id == id ? &*found->second : nullptr;
}

void Scheduler::propose(SequenceId id, std::vector<int32_t> drafts) {
  const Sequence* sequence = find(id);
  if (sequence != nullptr && sequence->num_pending == 0) by_id_.at(id)->drafts = std::move(drafts);
}

void Scheduler::drop_samples(SequenceId id) { truncate(id, by_id_.at(id)->num_known()); }

void Scheduler::set_paused(SequenceId id, bool is_paused) {
  if (find(id) != nullptr) by_id_.at(id)->is_paused = is_paused;
}

bool Scheduler::needs_long(const Sequence& sequence) const {
  return options_.short_context > 0 && sequence.length() > options_.short_context;
}

int32_t Scheduler::prefix_keys(const Sequence& sequence) const {
  return options_.two_positions ? sequence.num_prompt_tokens - 1 : 0;
}

// Whether it still has all that the query at this position reads.
bool Scheduler::can_resume(const Sequence& sequence, int32_t position) const {
  return position == 0 || (position >= prefix_keys(sequence) && pages_.has_window(sequence.table, position));
}

// Null if that step has retired.
Scheduler::OutstandingStep* Scheduler::last_step_of(const Sequence& sequence) {
  if (outstanding_.empty() || sequence.last_step < outstanding_.front().index) return nullptr;
  return &outstanding_[sequence.last_step - outstanding_.front().index];
}

PageTables::Later Scheduler::later_for(const Sequence& sequence) {
  OutstandingStep* const last_step = last_step_of(sequence);
  return last_step != nullptr ? &last_step->pages_to_release : nullptr;
}

void Scheduler::go_back(Queue::iterator sequence, int32_t num_computed) {
  sequence->drafts.clear();
  if (can_resume(*sequence, num_computed)) {
    rewind(*sequence, num_computed);
  } else {
    requeue(sequence);
  }
}

// Forgets what was computed after the given count, and whatever is being sampled or scored.
void Scheduler::rewind(Sequence& sequence, int32_t num_computed) {
  sequence.num_computed = num_computed;
  sequence.num_settled = std::min(sequence.num_settled, num_computed);
  sequence.num_pending = 0;
  if (sequence.prompt) sequence.num_scored = sequence.num_scores();
  sequence.first_valid_step = counters_.num_steps;
  pages_.drop_from(sequence.table, num_computed, later_for(sequence));
}

void Scheduler::stop_running(Sequence& sequence) {
  rewind(sequence, 0);
  OutstandingStep* const last_step = last_step_of(sequence);
  (last_step != nullptr ? last_step->rows_to_release : free_rows_).push_back(*sequence.row);
  sequence.row.reset();
}

// It starts again from whatever the prefix cache has.
void Scheduler::requeue(Queue::iterator sequence) {
  stop_running(*sequence);
  waiting_.splice(waiting_.begin(), running_, sequence);
}

void Scheduler::remove(Queue::iterator sequence) {
  Queue& queue = sequence->row ? running_ : waiting_;
  if (sequence->row) stop_running(*sequence);
  by_id_.erase(sequence->id);
  queue.erase(sequence);
}

}  // namespace tessera
