// Decides which tokens each step computes, and in which pages. It knows no device, thread, clock or tokenizer.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "schedule/beam_search.h"
#include "schedule/sequence.h"

namespace tessera {

struct SchedulerOptions {
  StepLimits limits;  // there is a device row for each of `max_slices`, and `max_samples` is no fewer
  PageLayout layout;
  int32_t num_pages = 0;  // enough for one sequence of `max_context`
  bool prefix_cache = true;
  int32_t short_context = 0;  // if not 0, a sequence that is longer has `long_context` slices
  // All of a prompt's tokens but the last are `prefix_keys`. Prompts must then fit a step, no group may have a window,
  // and the prefix cache must be off.
  bool two_positions = false;
  // Of a pipeline. Only its last stage knows a sampled token, so a sequence sits out until that is committed, and each
  // plan takes only its share of the sequences.
  int32_t num_stages = 1;
  uint64_t hash_mask = ~uint64_t{0};  // see PagePool
};

struct SchedulerCounters {
  int64_t num_steps = 0;
  int64_t num_computed_tokens = 0;
  int64_t num_cached_tokens = 0;  // of prompts
  int64_t num_generated_tokens = 0;
  int64_t num_preemptions = 0;
  int64_t num_prompt_tokens = 0;
  int64_t num_draft_tokens = 0;
  int64_t num_accepted_draft_tokens = 0;
};

// The samples that a plan has for one sequence: one, and one more after each draft.
struct Draw {
  SequenceId id = 0;
  int32_t first_row = 0;
  std::vector<int32_t> drafts;
};

// Any number of plans may be outstanding, and every method may be called while they are. A sequence whose next token
// the device cannot know, because it is a beam or has drafts in flight, sits out until the commit.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  // The ids are not in use, and the prompt is not empty and leaves room in the context for a token, if one is wanted.
  // Choice c is the sequence id + c, with c added to `sampling.choice`. One choice computes the prompt, and the others
  // fork from it then; until they have, they can only be cancelled.
  void add(SequenceId id, std::vector<int32_t> prompt, SequenceOptions options, int32_t num_choices = 1);
  // Returns false if there is no such sequence: a sequence is gone with the event that finishes it.
  bool cancel(SequenceId id);
  // The child starts with the parent's options and committed tokens, and shares its pages if a row is free. If
  // none is, it waits ahead of the others.
  void fork(SequenceId parent_id, SequenceId child_id, const SampleRow& sampling);
  // Keeps the first `num_tokens` tokens, which cover the prompt and are all committed, appends `more`, and goes on from
  // there.
  void truncate(SequenceId id, int32_t num_tokens, std::span<const int32_t> more = {});
  // Beam i is the sequence first_id + i, before and after. All `num_beams` have reported their candidates.
  void branch(SequenceId first_id, int32_t num_beams, std::span<const Continuation> next);

  // Null if there is no such sequence, or if it is a choice that has yet to fork.
  const Sequence* find(SequenceId id) const;
  // Guesses at what follows the committed tokens. As many as there is room for are checked with the next one, and the
  // rest are forgotten. Does nothing if that token is already being sampled.
  void propose(SequenceId id, std::vector<int32_t> drafts);
  // Whatever outstanding plans sample for the sequence is dropped, and will be sampled again.
  void drop_samples(SequenceId id);
  // A paused sequence keeps its place, but is in no plan. Does nothing where `find` gives null.
  void set_paused(SequenceId id, bool is_paused);

  // The next step, valid until the next call. An empty plan is not outstanding: it means that there is no sequence, or
  // that none can go on until a commit, a branch or the end of a pause.
  const StepPlan& plan();
  // Retires the oldest outstanding plan. The events are the caller's until the next call.
  std::vector<SequenceEvent>& commit(StepResult result);

  int32_t num_waiting() const { return static_cast<int32_t>(by_id_.size() - running_.size()); }
  int32_t num_running() const { return static_cast<int32_t>(running_.size()); }
  // How many drafts the next plan has room for in all.
  int32_t max_drafts() const;
  int32_t num_used_pages() const { return options_.num_pages - pages_.num_available(); }
  // How many of the newest plan's slices compute nothing but their sequence's newest output token, and its drafts.
  int32_t num_planned_decodes() const { return num_planned_decodes_; }
  // Those of the newest plan, while it is outstanding.
  const std::vector<Draw>& planned_draws() const { return outstanding_.back().draws; }
  const SchedulerCounters& counters() const { return counters_; }

 private:
  using Queue = std::list<Sequence>;

  // A run of a plan's scored prompt tokens.
  struct ScoredRun {
    SequenceId id = 0;
    int32_t count = 0;
    bool wants_logits = false;
  };

  struct OutstandingStep {
    int64_t index = 0;
    std::vector<Draw> draws;
    std::vector<ScoredRun> scored;
    std::vector<int32_t> candidate_offsets;
    std::vector<int32_t> wanted_logits;
    std::vector<int32_t> pages_to_release;
    std::vector<int32_t> rows_to_release;
  };

  // planning.cpp
  void restart_outgrown();
  bool evict_held_beam();
  bool continue_running(OutstandingStep& step);
  bool is_ready(const Sequence& sequence) const;
  Stretch next_stretch(const Sequence& sequence, int32_t begin) const;
  bool make_room(Sequence& sequence, Stretch stretch);
  bool pages_are_returning() const;
  void admit_waiting(OutstandingStep& step);
  std::optional<Stretch> admit(Sequence& sequence, int32_t num_reserved_pages);
  void add_slice(Sequence& sequence, Stretch stretch, OutstandingStep& step);
  std::vector<int32_t> take_drafts(Sequence& sequence);
  void add_sample(const Sequence& sequence, int32_t back);
  void add_prompt_scoring(Sequence& sequence, const Slice& slice, OutstandingStep& step);
  bool has_budget() const;
  int32_t growth_of(const Sequence& sequence) const;

  // committing.cpp
  std::optional<Queue::iterator> find_valid(SequenceId id, const OutstandingStep& step) const;
  void commit_prompt_scores(const OutstandingStep& step, const StepResult& result);
  void commit_draw(Queue::iterator sequence, const Draw& draw, const OutstandingStep& step, StepResult& result);
  SequenceEvent read_row(const Sequence& sequence, int32_t row, const OutstandingStep& step, StepResult& result) const;
  void retry_alone(Queue::iterator sequence);
  void settle(Sequence& sequence);
  FinishReason append(Sequence& sequence, int32_t token);

  // scheduler.cpp
  Queue::iterator make_child(Queue::iterator parent);
  bool needs_long(const Sequence& sequence) const;
  int32_t prefix_keys(const Sequence& sequence) const;
  bool can_resume(const Sequence& sequence, int32_t position) const;
  OutstandingStep* last_step_of(const Sequence& sequence);
  PageTables::Later later_for(const Sequence& sequence);
  void go_back(Queue::iterator sequence, int32_t num_computed);
  void rewind(Sequence& sequence, int32_t num_computed);
  void stop_running(Sequence& sequence);
  void requeue(Queue::iterator sequence);
  void remove(Queue::iterator sequence);

  SchedulerOptions options_;
  PageTables pages_;
  std::vector<int32_t> free_rows_;
  Queue running_;  // oldest first: served from the front, preempted from the back
  Queue waiting_;  // these hold no row or page
  std::unordered_map<SequenceId, Queue::iterator> by_id_;  // a follower's entry is the sequence that it follows
  std::deque<OutstandingStep> outstanding_;

  StepPlan plan_;
  int32_t num_planned_decodes_ = 0;
  int32_t num_spare_rows_ = 0;  // of logits, for the drafts of the plan that is being made
  std::vector<SequenceEvent> events_;
  SchedulerCounters counters_;
};

}  // namespace tessera
