// A step gives each sequence, oldest first, some of the tokens that it knows and has not computed.
#include "schedule/scheduler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/portable.h"

namespace tessera {
namespace {

bool is_finite(const TokenScores& scores) { return std::isfinite(scores.logprob); }

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options), pool_(options.num_pages, options.hash_mask), free_rows_(options.limits.max_slices) {
  std::iota(free_rows_.rbegin(), free_rows_.rend(), 0);
}

void Scheduler::add(SequenceId id, std::vector<int32_t> prompt, SequenceOptions options, int32_t num_choices) {
  const auto size = static_cast<int32_t>(prompt.size());
  // A token is sampled even if none is wanted: its logits show whether the prompt's pages are sound.
  const int32_t max_length = size + std::max(1, std::min(options.max_tokens, options_.limits.max_context - size));
  std::sort(options.stop_tokens.begin(), options.stop_tokens.end());
  const auto sequence = waiting_.insert(waiting_.end(), {.id = id,
                                                         .options = std::move(options),
                                                         .tokens = std::move(prompt),
                                                         .num_prompt_tokens = size,
                                                         .max_length = max_length,
                                                         .first_valid_step = counters_.num_steps});
  if (sequence->options.num_prompt_top != unscored) {
    sequence->prompt_scores = std::make_shared<std::vector<TokenScores>>();
  }
  by_id_[id] = sequence;
  for (int32_t choice = 1; choice < num_choices; ++choice) {
    sequence->followers.push_back({id + choice, sequence->options.sampling});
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
    sequence.id = sequence.followers.front().id;
    sequence.options.sampling = sequence.followers.front().sampling;
    rewind(sequence, sequence.num_settled);
  }
  std::erase_if(sequence.followers, [&](const Follower& each) { return each.id == id || each.id == sequence.id; });
  by_id_.erase(found);
  return true;
}

void Scheduler::fork(SequenceId parent_id, SequenceId child_id, const SampleRow& sampling) {
  const Sequence& parent = *by_id_.at(parent_id);
  Sequence child{.id = child_id,
                 .options = parent.options,
                 .tokens = parent.tokens,
                 .num_prompt_tokens = parent.num_prompt_tokens,
                 .max_length = parent.max_length,
                 .num_cached_tokens = parent.num_cached_tokens,
                 .prompt_scores = parent.prompt_scores,
                 .first_valid_step = counters_.num_steps};
  child.options.sampling = sampling;
  if (parent.lacks_prompt_scores())
    child.prompt_scores = std::make_shared<std::vector<TokenScores>>(*parent.prompt_scores);
  if (child.prompt_scores) child.num_scored = static_cast<int32_t>(child.prompt_scores->size());
  if (parent.num_settled > 0 && !free_rows_.empty()) {
    child.row = free_rows_.back();
    free_rows_.pop_back();
    child.num_computed = child.num_settled = parent.num_settled;
    child.pages.assign(parent.pages.begin(), parent.pages.begin() + pages_for(parent.num_settled));
    child.prefixes = parent.prefixes;
    for (const int32_t page : child.pages) pool_.hold(page);
  }
  Queue& queue = child.row ? running_ : waiting_;
  const auto place = child.row ? queue.end() : queue.begin();
  by_id_[child_id] = queue.insert(place, std::move(child));
}

void Scheduler::truncate(SequenceId id, int32_t num_tokens) {
  Sequence& sequence = *by_id_.at(id);
  sequence.tokens.resize(num_tokens);
  rewind(sequence, std::min(sequence.num_settled, num_tokens - 1));
}

const StepPlan& Scheduler::plan() {
  plan_.copies.clear();
  plan_.slices.clear();
  plan_.samples.clear();
  plan_.tokens.clear();
  plan_.pages.clear();
  plan_.num_top.clear();
  plan_.prompt_scoring = {};
  num_planned_decodes_ = 0;

  OutstandingStep step{.index = counters_.num_steps};
  step.sampled.reserve(running_.size());
  // Pages that come back while a running sequence is short of them are not for newcomers.
  if (continue_running(step)) admit_waiting(step);
  if (!plan_.num_top.empty()) plan_.num_top.resize(plan_.samples.size(), unscored);
  if (!plan_.empty()) {
    outstanding_.push_back(std::move(step));
    ++counters_.num_steps;
    counters_.num_computed_tokens += std::ssize(plan_.tokens);
  }
  return plan_;
}

// Returns whether every sequence that it tried got its pages.
bool Scheduler::continue_running(OutstandingStep& step) {
  bool all_have_room = true;
  for (auto sequence = running_.begin(); sequence != running_.end() && has_budget(); ++sequence) {
    if (sequence->is_ending()) continue;
    if (make_room(*sequence, step)) {
      add_slice(*sequence, step);
    } else {
      all_have_room = false;
    }
  }
  return all_have_room;
}

// Gives the sequence pages of its own for all that it has yet to compute, or makes it sit this step out. Only younger
// sequences are preempted, and any one sequence fits the cache, so the oldest always gets to its end.
bool Scheduler::make_room(Sequence& sequence, OutstandingStep& step) {
  const int32_t num_missing = pages_for(sequence.length()) - static_cast<int32_t>(sequence.pages.size());
  int32_t* const part_filled = sequence.num_computed % options_.page_size == 0
                                   ? nullptr
                                   : &sequence.pages[sequence.num_computed / options_.page_size];
  const auto must_copy = [&] { return part_filled != nullptr && pool_.num_holders(*part_filled) > 1; };

  while (pool_.num_available() < num_missing + (must_copy() ? 1 : 0)) {
    if (pages_are_returning(step) || &running_.back() == &sequence) return false;
    stop_running(running_.back());
    waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
    ++counters_.num_preemptions;
  }

  if (must_copy()) {
    plan_.copies.push_back({.from = *part_filled, .to = pool_.allocate()});
    step.pages_to_release.push_back(*part_filled);
    *part_filled = plan_.copies.back().to;
  } else if (part_filled != nullptr) {
    pool_.evict(*part_filled);  // after a truncation, the cache may know it by the tokens that it had
  }
  for (int32_t i = 0; i < num_missing; ++i) sequence.pages.push_back(pool_.allocate());
  return true;
}

// Whether a commit will give pages back without a preemption.
bool Scheduler::pages_are_returning(const OutstandingStep& step) const {
  const auto releases = [](const OutstandingStep& each) { return !each.pages_to_release.empty(); };
  return std::ranges::any_of(running_, &Sequence::is_ending) || releases(step) ||
         std::ranges::any_of(outstanding_, releases);
}

void Scheduler::admit_waiting(OutstandingStep& step) {
  if (waiting_.empty() || free_rows_.empty()) return;
  // A newcomer that took the pages which others are about to need would be preempted at once.
  auto num_reserved_pages =
      static_cast<int32_t>(std::ranges::count_if(running_, [&](const Sequence& each) { return may_grow(each); }));
  while (!waiting_.empty() && !free_rows_.empty() && has_budget() && admit(waiting_.front(), num_reserved_pages)) {
    running_.splice(running_.end(), waiting_, waiting_.begin());
    num_reserved_pages += may_grow(running_.back()) ? 1 : 0;
    add_slice(running_.back(), step);
  }
}

// Takes a row, and pages for all of the sequence's tokens at once, so that a chunked prompt cannot run out half way.
bool Scheduler::admit(Sequence& sequence, int32_t num_reserved_pages) {
  // Logits are not cached, so the last token is always computed, and so is each whose logits are yet to be scored.
  const int32_t num_skippable = sequence.lacks_prompt_scores() ? sequence.num_scored : sequence.length() - 1;
  const int32_t max_hits = options_.prefix_cache ? num_skippable / options_.page_size : 0;
  std::vector<int32_t> hits;
  int32_t num_needed = pages_for(sequence.length());
  while (std::ssize(hits) < max_hits) {
    const auto hit = pool_.find(next_page_key(sequence));
    if (!hit) break;
    hits.push_back(hit->page);
    sequence.prefixes.push_back(hit->prefix);
    if (pool_.num_holders(hit->page) > 0) --num_needed;
  }
  if (num_needed + num_reserved_pages > pool_.num_available()) {
    sequence.prefixes.clear();
    return false;
  }

  sequence.row = free_rows_.back();
  free_rows_.pop_back();
  sequence.pages = std::move(hits);
  for (const int32_t page : sequence.pages) pool_.hold(page);
  sequence.num_computed = sequence.num_settled = static_cast<int32_t>(sequence.pages.size()) * options_.page_size;
  while (std::ssize(sequence.pages) < pages_for(sequence.length())) sequence.pages.push_back(pool_.allocate());
  if (!sequence.num_cached_tokens) {
    sequence.num_cached_tokens = std::min(sequence.num_computed, sequence.num_prompt_tokens);
    counters_.num_cached_tokens += *sequence.num_cached_tokens;
    counters_.num_prompt_tokens += sequence.num_prompt_tokens;
  }
  return true;
}

void Scheduler::add_slice(Sequence& sequence, OutstandingStep& step) {
  const auto first_token = static_cast<int32_t>(plan_.tokens.size());
  const int32_t begin = sequence.num_computed;
  const int32_t end = begin + std::min(sequence.length() - begin, options_.limits.max_tokens - first_token);

  if (sequence.num_pending > 0) {
    plan_.tokens.push_back(pending_token);
  } else {
    plan_.tokens.insert(plan_.tokens.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  }
  if (end == sequence.length()) {
    if (end - begin == 1 && begin >= sequence.num_prompt_tokens) ++num_planned_decodes_;
    if (sequence.options.num_top != unscored) {
      plan_.num_top.resize(plan_.samples.size(), unscored);
      plan_.num_top.push_back(sequence.options.num_top);
    }
    plan_.samples.push_back(sequence.options.sampling);
    plan_.samples.back().slice = static_cast<int32_t>(plan_.slices.size());
    step.sampled.push_back(sequence.id);
    ++sequence.num_pending;
  }
  plan_.slices.push_back({.row = *sequence.row,
                          .first_token = first_token,
                          .num_tokens = end - begin,
                          .position = begin,
                          .first_page = static_cast<int32_t>(plan_.pages.size())});
  plan_.pages.insert(plan_.pages.end(), sequence.pages.begin(), sequence.pages.begin() + pages_for(end));
  if (sequence.prompt_scores) add_prompt_scoring(sequence, plan_.slices.back(), step);
  sequence.num_computed = end;
  sequence.last_step = step.index;
}

// The logits at position p score the prompt's token p + 1.
void Scheduler::add_prompt_scoring(Sequence& sequence, const Slice& slice, OutstandingStep& step) {
  const int32_t end = std::min(slice.position + slice.num_tokens, sequence.num_prompt_tokens - 1);
  if (end <= sequence.num_scored) return;
  step.scored.emplace_back(sequence.id, end - sequence.num_scored);
  for (; sequence.num_scored < end; ++sequence.num_scored) {
    plan_.prompt_scoring.from.push_back(slice.first_token + sequence.num_scored - slice.position);
    plan_.prompt_scoring.tokens.push_back(sequence.tokens[sequence.num_scored + 1]);
    plan_.prompt_scoring.num_top.push_back(sequence.options.num_prompt_top);
  }
}

// A sequence's very last token is sampled, but never computed.
bool Scheduler::may_grow(const Sequence& sequence) const {
  return std::ssize(sequence.pages) < pages_for(sequence.max_length - 1);
}

int32_t Scheduler::pages_for(int32_t num_tokens) const { return ceil_div(num_tokens, options_.page_size); }

const std::vector<SequenceEvent>& Scheduler::commit(const StepResult& result) {
  const OutstandingStep step = std::move(outstanding_.front());
  outstanding_.pop_front();
  for (const int32_t page : step.pages_to_release) pool_.release(page);
  free_rows_.insert(free_rows_.end(), step.rows_to_release.begin(), step.rows_to_release.end());

  commit_prompt_scores(step, result);
  events_.clear();
  for (size_t i = 0; i < step.sampled.size(); ++i) {
    if (const auto sequence = find_valid(step.sampled[i], step)) {
      commit_sample(*sequence, result.tokens[i],
                    (*sequence)->options.num_top == unscored ? nullptr : &result.scores[i]);
    }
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
  auto next = result.prompt_scores.begin();
  for (const auto& [id, count] : step.scored) {
    if (const auto sequence = find_valid(id, step)) {
      std::vector<TokenScores>& scores = *(*sequence)->prompt_scores;
      scores.insert(scores.end(), next, next + count);
    }
    next += count;
  }
}

void Scheduler::commit_sample(Queue::iterator sequence, int32_t token, const TokenScores* scores) {
  SequenceEvent event{.id = sequence->id, .token = token, .num_cached_tokens = *sequence->num_cached_tokens};
  if (token == non_finite_token || (scores != nullptr && !is_finite(*scores)) ||
      (sequence->prompt_scores && !std::ranges::all_of(*sequence->prompt_scores, is_finite))) {
    event.token = non_finite_token;
    event.finish = FinishReason::error;
    for (const Follower& follower : sequence->followers) {
      events_.emplace_back(event).id = follower.id;
      by_id_.erase(follower.id);
    }
  } else {
    settle(*sequence);
    event.prompt_scores = std::exchange(sequence->prompt_scores, nullptr);
    if (sequence->options.max_tokens == 0) {
      event.token = no_token;
      event.finish = FinishReason::length;
    } else {
      if (scores != nullptr) event.scores = *scores;
      event.finish = append(*sequence, token);
    }
  }
  if (event.finish != FinishReason::none) remove(sequence);
  events_.push_back(std::move(event));
}

// A NaN in any of a sequence's keys or values reaches its logits. So finite logits vouch for its pages, and only then
// may the prefix cache or a fork have them.
void Scheduler::settle(Sequence& sequence) {
  sequence.num_settled = static_cast<int32_t>(sequence.tokens.size());
  while (options_.prefix_cache && std::ssize(sequence.prefixes) < sequence.num_settled / options_.page_size) {
    sequence.prefixes.push_back(pool_.enter(sequence.pages[sequence.prefixes.size()], next_page_key(sequence)));
  }
  // Each computes the prompt's last token again, to draw from its logits.
  for (const Follower& follower : std::exchange(sequence.followers, {})) {
    fork(sequence.id, follower.id, follower.sampling);
    truncate(follower.id, sequence.num_prompt_tokens);
  }
}

FinishReason Scheduler::append(Sequence& sequence, int32_t token) {
  sequence.tokens.push_back(token);
  --sequence.num_pending;
  ++counters_.num_generated_tokens;
  if (std::ranges::binary_search(sequence.options.stop_tokens, token)) return FinishReason::stop;
  return std::ssize(sequence.tokens) == sequence.max_length ? FinishReason::length : FinishReason::none;
}

// Of the first page that `prefixes` does not cover.
PageKey Scheduler::next_page_key(const Sequence& sequence) const {
  const auto tokens =
      std::span(sequence.tokens).subspan(sequence.prefixes.size() * options_.page_size, options_.page_size);
  if (sequence.prefixes.empty()) return {.salt = sequence.options.cache_salt, .tokens = tokens};
  return {.parent = sequence.prefixes.back(), .tokens = tokens};
}

// Null if that step has retired.
Scheduler::OutstandingStep* Scheduler::last_step_of(const Sequence& sequence) {
  if (outstanding_.empty() || sequence.last_step < outstanding_.front().index) return nullptr;
  return &outstanding_[sequence.last_step - outstanding_.front().index];
}

// Forgets what was computed after the given count, and whatever is being sampled or scored.
void Scheduler::rewind(Sequence& sequence, int32_t num_computed) {
  sequence.num_computed = sequence.num_settled = num_computed;
  sequence.num_pending = 0;
  if (sequence.prompt_scores) sequence.num_scored = static_cast<int32_t>(sequence.prompt_scores->size());
  sequence.first_valid_step = counters_.num_steps;
  sequence.prefixes.resize(std::min<size_t>(sequence.prefixes.size(), num_computed / options_.page_size));
  // Last page first, so that the prefix cache evicts a sequence from its end.
  OutstandingStep* const last_step = last_step_of(sequence);
  for (; std::ssize(sequence.pages) > pages_for(num_computed); sequence.pages.pop_back()) {
    if (last_step != nullptr) {
      last_step->pages_to_release.push_back(sequence.pages.back());
    } else {
      pool_.release(sequence.pages.back());
    }
  }
}

void Scheduler::stop_running(Sequence& sequence) {
  rewind(sequence, 0);
  OutstandingStep* const last_step = last_step_of(sequence);
  (last_step != nullptr ? last_step->rows_to_release : free_rows_).push_back(*sequence.row);
  sequence.row.reset();
}

void Scheduler::remove(Queue::iterator sequence) {
  Queue& queue = sequence->row ? running_ : waiting_;
  if (sequence->row) stop_running(*sequence);
  by_id_.erase(sequence->id);
  queue.erase(sequence);
}

}  // namespace tessera
