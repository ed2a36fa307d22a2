// A step gives each sequence, oldest first, some of the tokens that it knows and has not computed.
#include <algorithm>
#include <string>
#include <utility>

#include "schedule/scheduler.h"

namespace tessera {
namespace {

// Keeps the capacity of the lists that every step has.
void clear(StepPlan& plan) {
  plan.copies.clear();
  plan.slices.clear();
  plan.samples.clear();
  plan.tokens.clear();
  plan.pages.clear();
  plan.num_top.clear();
  plan.candidate_offsets.clear();
  plan.wanted_logits.clear();
  plan.prompt_scoring = {};
}

// Extends a list of offsets over rows that have no candidates.
void pad_offsets(std::vector<int32_t>& offsets, size_t num_rows) {
  offsets.resize(num_rows + 1, offsets.empty() ? 0 : int32_t{offsets.back()});
}

// The earliest position that a sequence may be sent back to without starting again: that of its last known token.
int32_t earliest_position(const Sequence& sequence, int32_t begin) { return std::min(begin, sequence.num_known() - 1); }

}  // namespace

// What is left when every sequence that could run has a token and a row of logits.
int32_t Scheduler::max_drafts() const {
  const StepLimits& limits = options_.limits;
  return std::min(limits.max_samples, limits.max_tokens) -
         static_cast<int32_t>(std::min<size_t>(running_.size() + waiting_.size(), limits.max_slices));
}

const StepPlan& Scheduler::plan() {
  clear(plan_);
  num_planned_decodes_ = 0;
  num_spare_rows_ = max_drafts();
  if (options_.short_context > 0) restart_outgrown();

  OutstandingStep step{.index = counters_.num_steps};
  step.draws.reserve(running_.size());
  do {
    // Pages that come back while a running sequence is short of them are not for newcomers.
    if (continue_running(step)) admit_waiting(step);
  } while (plan_.empty() && outstanding_.empty() && evict_held_beam());
  if (plan_.empty()) return plan_;

  if (!plan_.num_top.empty()) plan_.num_top.resize(plan_.samples.size(), unscored);
  if (!plan_.candidate_offsets.empty()) pad_offsets(plan_.candidate_offsets, plan_.samples.size());
  step.candidate_offsets = plan_.candidate_offsets;
  step.wanted_logits = plan_.wanted_logits;
  for (const PageCopy& copy : plan_.copies) step.pages_to_release.push_back(copy.from);
  outstanding_.push_back(std::move(step));
  ++counters_.num_steps;
  counters_.num_computed_tokens += std::ssize(plan_.tokens);
  return plan_;
}

// Keys and queries must share their frequencies, so a sequence that crosses the boundary is computed again.
void Scheduler::restart_outgrown() {
  for (auto next = running_.begin(); next != running_.end();) {
    const auto sequence = next++;
    if (sequence->num_pending == 0 && needs_long(*sequence) != sequence->is_long) requeue(sequence);
  }
}

// Beams that have reported may hold the rows or pages for which the rest of their search is waiting.
bool Scheduler::evict_held_beam() {
  if (std::ranges::all_of(running_, &Sequence::is_held) && std::ranges::all_of(waiting_, &Sequence::is_held)) {
    return false;
  }
  const auto youngest = std::ranges::find_if(running_.rbegin(), running_.rend(), &Sequence::awaits_branch);
  if (youngest == running_.rend()) return false;
  requeue(std::prev(youngest.base()));
  ++counters_.num_preemptions;
  return true;
}

// Returns whether every sequence that it tried got its pages.
bool Scheduler::continue_running(OutstandingStep& step) {
  bool all_have_room = true;
  for (auto sequence = running_.begin(); sequence != running_.end() && has_budget(); ++sequence) {
    if (!is_ready(*sequence)) continue;
    pages_.drop_behind_window(sequence->table, earliest_position(*sequence, sequence->num_computed),
                              later_for(*sequence));
    const Stretch stretch = next_stretch(*sequence, sequence->num_computed);
    if (stretch.end <= stretch.begin) continue;
    if (make_room(*sequence, stretch)) {
      add_slice(*sequence, stretch, step);
    } else {
      all_have_room = false;
    }
  }
  return all_have_room;
}

bool Scheduler::is_ready(const Sequence& sequence) const {
  if (sequence.is_held()) return false;
  if (sequence.num_pending == 0) return true;
  if (options_.num_stages > 1) return false;
  const bool has_drafts_in_flight = sequence.num_computed >= sequence.length();
  return !sequence.is_ending() && !sequence.is_beam() && !has_drafts_in_flight &&
         needs_long(sequence) == sequence.is_long;
}

// Empty if the sequence must sit this step out.
Stretch Scheduler::next_stretch(const Sequence& sequence, int32_t begin) const {
  const int32_t length = sequence.length();
  const int32_t budget = options_.limits.max_tokens - static_cast<int32_t>(plan_.tokens.size());
  const int32_t end = std::min({length, begin + budget, pages_.reach(earliest_position(sequence, begin), length)});
  return {.begin = begin, .end = end < prefix_keys(sequence) ? begin : end, .length = length};
}

// Frees enough pages for the stretch, or makes the sequence sit this step out. Only younger sequences are preempted,
// and any one sequence fits the cache, so the oldest always gets to its end.
bool Scheduler::make_room(Sequence& sequence, Stretch stretch) {
  while (pages_.num_available() < pages_.num_missing(sequence.table, stretch, plan_.copies)) {
    if (pages_are_returning() || &running_.back() == &sequence) return false;
    requeue(std::prev(running_.end()));
    ++counters_.num_preemptions;
  }
  return true;
}

// Whether a commit will give pages back without a preemption.
bool Scheduler::pages_are_returning() const {
  const auto releases = [](const OutstandingStep& each) { return !each.pages_to_release.empty(); };
  return std::ranges::any_of(running_, &Sequence::is_ending) || !plan_.copies.empty() ||
         std::ranges::any_of(outstanding_, releases);
}

void Scheduler::admit_waiting(OutstandingStep& step) {
  if (waiting_.empty() || free_rows_.empty()) return;
  // A newcomer that took the pages or rows which others are about to need would be preempted at once.
  int32_t num_reserved_pages = 0;
  int32_t num_reserved_rows = 0;
  const auto reserve_for = [&](const Sequence& sequence) {
    num_reserved_pages += growth_of(sequence);
    num_reserved_rows += sequence.num_rows_needed() - 1;
  };
  std::ranges::for_each(running_, reserve_for);
  for (auto next = waiting_.begin(); next != waiting_.end() && has_budget();) {
    const auto sequence = next++;
    if (sequence->is_held()) continue;
    if (num_reserved_rows + sequence->num_rows_needed() > std::ssize(free_rows_)) return;
    const std::optional<Stretch> stretch = admit(*sequence, num_reserved_pages);
    if (!stretch) return;
    running_.splice(running_.end(), waiting_, sequence);
    add_slice(*sequence, *stretch, step);
    reserve_for(*sequence);
  }
}

// Takes a row and the cached pages, if the first stretch can have the rest.
std::optional<Stretch> Scheduler::admit(Sequence& sequence, int32_t num_reserved_pages) {
  sequence.is_long = needs_long(sequence);
  sequence.salt =
      std::to_string(sequence.options->adapter) + (sequence.is_long ? 'L' : 'S') + sequence.options->cache_salt;
  PageTable cached;
  if (options_.prefix_cache && !sequence.stands_alone) {
    cached = pages_.look_up(std::span(sequence.tokens).first(sequence.num_skippable()), sequence.salt);
  }
  const Stretch stretch =
      next_stretch(sequence, static_cast<int32_t>(cached.prefixes.size()) * options_.layout.page_size);
  const int32_t num_needed = pages_.num_idle(cached) + pages_.num_missing(cached, stretch, plan_.copies);
  if (stretch.end <= stretch.begin || num_needed + num_reserved_pages > pages_.num_available()) return std::nullopt;

  sequence.row = free_rows_.back();
  free_rows_.pop_back();
  sequence.table = std::move(cached);
  pages_.hold(sequence.table);
  sequence.num_computed = sequence.num_settled = stretch.begin;
  sequence.has_unproven_pages = stretch.begin > 0 && options_.layout.widest_window() > 0;
  if (!sequence.num_cached_tokens) {
    sequence.num_cached_tokens = std::min(sequence.num_computed, sequence.num_prompt_tokens);
    counters_.num_cached_tokens += *sequence.num_cached_tokens;
    counters_.num_prompt_tokens += sequence.num_prompt_tokens;
  }
  return stretch;
}

void Scheduler::add_slice(Sequence& sequence, Stretch stretch, OutstandingStep& step) {
  pages_.fill(sequence.table, stretch, plan_.copies);
  const auto first_token = static_cast<int32_t>(plan_.tokens.size());
  const int32_t begin = stretch.begin;
  int32_t end = stretch.end;
  if (sequence.num_pending > 0) {
    plan_.tokens.push_back(pending_token);
  } else {
    plan_.tokens.insert(plan_.tokens.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  }
  if (end == sequence.length()) {
    if (end - begin == 1 && begin >= sequence.num_prompt_tokens) ++num_planned_decodes_;
    const Draw& draw = step.draws.emplace_back(Draw{
        .id = sequence.id, .first_row = static_cast<int32_t>(plan_.samples.size()), .drafts = take_drafts(sequence)});
    plan_.tokens.insert(plan_.tokens.end(), draw.drafts.begin(), draw.drafts.end());
    const auto num_drafts = static_cast<int32_t>(draw.drafts.size());
    for (int32_t back = num_drafts; back >= 0; --back) add_sample(sequence, back);
    end += num_drafts;
    ++sequence.num_pending;
  }
  plan_.slices.push_back({.row = *sequence.row,
                          .first_token = first_token,
                          .num_tokens = end - begin,
                          .position = begin,
                          .first_page = static_cast<int32_t>(plan_.pages.size()),
                          .adapter = sequence.options->adapter,
                          .prefix_keys = prefix_keys(sequence),
                          .long_context = sequence.is_long ? 1 : 0});
  const auto pages = sequence.table.pages.begin();
  plan_.pages.insert(plan_.pages.end(), pages, pages + options_.layout.pages_for(end) * options_.layout.num_groups());
  if (sequence.prompt) add_prompt_scoring(sequence, plan_.slices.back(), step);
  sequence.num_computed = end;
  sequence.last_step = step.index;
}

// Those that fit the step, the sequence's limits and the free pages: nobody is preempted for a guess.
std::vector<int32_t> Scheduler::take_drafts(Sequence& sequence) {
  std::vector<int32_t> drafts = std::exchange(sequence.drafts, {});
  if (drafts.empty() || sequence.stands_alone) return {};
  const int32_t length = sequence.length();
  int32_t end = length + std::min({static_cast<int32_t>(drafts.size()), num_spare_rows_,
                                   options_.limits.max_tokens - static_cast<int32_t>(plan_.tokens.size())});
  end = std::min(end, sequence.max_length - 1);
  if (options_.short_context > 0 && !sequence.is_long) end = std::min(end, options_.short_context);
  if (end <= length) return {};
  if (pages_.num_missing(sequence.table, {length, end, length}, plan_.copies) <= pages_.num_available()) {
    pages_.fill(sequence.table, {length, end, length}, plan_.copies);
  } else {
    end = options_.layout.pages_for(length) * options_.layout.page_size;
  }
  drafts.resize(end - length);
  num_spare_rows_ -= end - length;
  sequence.has_unproven_pages |= !drafts.empty();
  return drafts;
}

// For the slice that is about to be added.
void Scheduler::add_sample(const Sequence& sequence, int32_t back) {
  const SequenceOptions& options = *sequence.options;
  const size_t row = plan_.samples.size();
  if (options.num_top != unscored) {
    plan_.num_top.resize(row, unscored);
    plan_.num_top.push_back(options.num_top);
  }
  if (sequence.is_beam()) {
    pad_offsets(plan_.candidate_offsets, row);
    plan_.candidate_offsets.push_back(plan_.candidate_offsets.back() + options.num_candidates);
  }
  // The logits after the prompt's last token are a sample's.
  if (options.wants_logits || (options.wants_prompt_logits && sequence.length() == sequence.num_prompt_tokens)) {
    plan_.wanted_logits.push_back(static_cast<int32_t>(row));
  }
  SampleRow& sample = plan_.samples.emplace_back(sequence.sampling);
  sample.slice = static_cast<int32_t>(plan_.slices.size());
  sample.back = back;
}

// The logits at position p score the prompt's token p + 1.
void Scheduler::add_prompt_scoring(Sequence& sequence, const Slice& slice, OutstandingStep& step) {
  const int32_t end = std::min(slice.position + slice.num_tokens, sequence.num_prompt_tokens - 1);
  if (end <= sequence.num_scored) return;
  const SequenceOptions& options = *sequence.options;
  PromptScoring& scoring = plan_.prompt_scoring;
  step.scored.push_back({sequence.id, end - sequence.num_scored, options.wants_prompt_logits});
  for (; sequence.num_scored < end; ++sequence.num_scored) {
    if (options.wants_prompt_logits) scoring.wanted_logits.push_back(static_cast<int32_t>(scoring.from.size()));
    scoring.from.push_back(slice.first_token + sequence.num_scored - slice.position);
    scoring.tokens.push_back(sequence.tokens[sequence.num_scored + 1]);
    scoring.num_top.push_back(options.num_prompt_top);
  }
}

bool Scheduler::has_budget() const {
  const StepLimits& limits = options_.limits;
  if (std::ssize(plan_.tokens) >= limits.max_tokens) return false;
  if (options_.num_stages == 1) return true;
  const auto num_sequences = std::min<int64_t>(std::ssize(running_) + std::ssize(waiting_), limits.max_slices);
  return std::ssize(plan_.slices) * options_.num_stages < num_sequences;
}

// The pages that it may soon ask for. A sequence's very last token is sampled, but never computed.
int32_t Scheduler::growth_of(const Sequence& sequence) const {
  const int32_t num_groups = options_.layout.num_groups();
  const bool may_grow =
      std::ssize(sequence.table.pages) / num_groups < options_.layout.pages_for(sequence.max_length - 1);
  return num_groups * (sequence.num_rows_needed() - (may_grow ? 0 : 1));
}

}  // namespace tessera
