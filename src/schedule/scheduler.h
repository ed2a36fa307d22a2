// Decides which tokens each step computes, and in which pages. It knows no device, thread, clock or tokenizer.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "schedule/finish_reason.h"
#include "schedule/page_pool.h"
#include "schedule/step.h"

namespace tessera {

using SequenceId = uint64_t;

struct SchedulerOptions {
  StepLimits limits;  // there is a device row for each of `max_slices`
  int32_t page_size = 0;
  int32_t num_pages = 0;  // enough for one sequence of `max_context`
  bool prefix_cache = true;
  uint64_t hash_mask = ~uint64_t{0};  // see PagePool
};

struct SequenceOptions {
  int32_t max_tokens = std::numeric_limits<int32_t>::max();  // to generate
  SampleRow sampling;                                        // `slice` is ignored
  std::vector<int32_t> stop_tokens;
  std::string cache_salt;
  int32_t num_top = unscored;  // alternatives in the scores of each output token
  int32_t num_prompt_top = unscored;
};

// In the one event of a sequence whose `max_tokens` is 0.
inline constexpr int32_t no_token = -1;

struct SequenceEvent {
  SequenceId id = 0;
  int32_t token = 0;  // `non_finite_token` with FinishReason::error
  FinishReason finish = FinishReason::none;
  int32_t num_cached_tokens = 0;  // of the prompt
  std::optional<TokenScores> scores;
  std::shared_ptr<const std::vector<TokenScores>> prompt_scores;  // in the first event, from the second token on
};

struct SchedulerCounters {
  int64_t num_steps = 0;
  int64_t num_computed_tokens = 0;
  int64_t num_cached_tokens = 0;  // of prompts
  int64_t num_generated_tokens = 0;
  int64_t num_preemptions = 0;
  int64_t num_prompt_tokens = 0;
};

// Any number of plans may be outstanding, and every method may be called while they are.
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
  // Keeps the first `num_tokens` tokens, which cover the prompt and are all committed, and goes on from there.
  void truncate(SequenceId id, int32_t num_tokens);

  // The next step, valid until the next call. An empty plan is not outstanding: it means that there is no sequence, or
  // that none can go on until a commit.
  const StepPlan& plan();
  // Retires the oldest outstanding plan. The events are valid until the next call.
  const std::vector<SequenceEvent>& commit(const StepResult& result);

  int32_t num_waiting() const { return static_cast<int32_t>(by_id_.size() - running_.size()); }
  int32_t num_running() const { return static_cast<int32_t>(running_.size()); }
  int32_t num_used_pages() const { return options_.num_pages - pool_.num_available(); }
  // How many of the newest plan's slices compute nothing but their sequence's newest output token.
  int32_t num_planned_decodes() const { return num_planned_decodes_; }
  // Whose token each of the newest plan's samples is, while that plan is outstanding.
  const std::vector<SequenceId>& planned_samples() const { return outstanding_.back().sampled; }
  const SchedulerCounters& counters() const { return counters_; }

 private:
  // A choice that has yet to fork.
  struct Follower {
    SequenceId id = 0;
    SampleRow sampling;
  };

  // num_settled <= num_computed <= length(), and num_settled < tokens.size().
  struct Sequence {
    SequenceId id = 0;
    SequenceOptions options;
    std::vector<int32_t> tokens;  // the prompt, then the committed output
    int32_t num_prompt_tokens = 0;
    int32_t max_length = 0;
    std::optional<int32_t> num_cached_tokens;  // set when it first runs
    std::vector<Follower> followers;

    // Committed so far. Null if they are not wanted, or have been reported. Choices share them once they are complete.
    std::shared_ptr<std::vector<TokenScores>> prompt_scores;
    int32_t num_scored = 0;  // once the outstanding plans have run

    int32_t num_pending = 0;   // tokens that outstanding plans sample
    int32_t num_computed = 0;  // once the outstanding plans have run
    int32_t num_settled = 0;   // computed, and known to have led to finite logits

    std::optional<int32_t> row;  // while it runs
    std::vector<int32_t> pages;
    std::vector<Prefix> prefixes;  // one for each leading page that the prefix cache has been told of
    int64_t last_step = -1;        // that uses its row and pages
    int64_t first_valid_step = 0;  // what earlier steps sample for it is dropped

    int32_t length() const { return static_cast<int32_t>(tokens.size()) + num_pending; }
    bool is_ending() const { return length() == max_length; }  // its last token is on the way
    bool lacks_prompt_scores() const { return prompt_scores && std::ssize(*prompt_scores) < num_prompt_tokens - 1; }
  };
  using Queue = std::list<Sequence>;

  struct OutstandingStep {
    int64_t index = 0;
    std::vector<SequenceId> sampled;
    std::vector<std::pair<SequenceId, int32_t>> scored;  // with how many of the plan's scored prompt tokens are its
    std::vector<int32_t> pages_to_release;
    std::vector<int32_t> rows_to_release;
  };

  // Planning.
  bool continue_running(OutstandingStep& step);
  bool make_room(Sequence& sequence, OutstandingStep& step);
  bool pages_are_returning(const OutstandingStep& step) const;
  void admit_waiting(OutstandingStep& step);
  bool admit(Sequence& sequence, int32_t num_reserved_pages);
  void add_slice(Sequence& sequence, OutstandingStep& step);
  void add_prompt_scoring(Sequence& sequence, const Slice& slice, OutstandingStep& step);
  bool has_budget() const { return std::ssize(plan_.tokens) < options_.limits.max_tokens; }
  bool may_grow(const Sequence& sequence) const;
  int32_t pages_for(int32_t num_tokens) const;

  // Committing.
  std::optional<Queue::iterator> find_valid(SequenceId id, const OutstandingStep& step) const;
  void commit_prompt_scores(const OutstandingStep& step, const StepResult& result);
  void commit_sample(Queue::iterator sequence, int32_t token, const TokenScores* scores);
  void settle(Sequence& sequence);
  FinishReason append(Sequence& sequence, int32_t token);
  PageKey next_page_key(const Sequence& sequence) const;

  // Giving back.
  OutstandingStep* last_step_of(const Sequence& sequence);
  void rewind(Sequence& sequence, int32_t num_computed);
  void stop_running(Sequence& sequence);
  void remove(Queue::iterator sequence);

  SchedulerOptions options_;
  PagePool pool_;
  std::vector<int32_t> free_rows_;
  Queue running_;  // oldest first: served from the front, preempted from the back
  Queue waiting_;  // these hold no row or page
  std::unordered_map<SequenceId, Queue::iterator> by_id_;  // a follower's entry is the sequence that it follows
  std::deque<OutstandingStep> outstanding_;

  StepPlan plan_;
  int32_t num_planned_decodes_ = 0;
  std::vector<SequenceEvent> events_;
  SchedulerCounters counters_;
};

}  // namespace tessera
