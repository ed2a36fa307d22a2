// The step thread's view of every constrained choice: which masks are ready, and which tokens have been confirmed.
#pragma once

#include <unordered_map>

#include "engine/mask_workers.h"
#include "schedule/row_edits.h"
#include "schedule/scheduler.h"

namespace tessera {

// A token may end or fail its choice, so its event is kept back until a worker has shown it to the constraint.
class Constraints {
 public:
  using Clock = std::chrono::steady_clock;

  // `wake` is called on another thread, when `collect` has something to take.
  Constraints(Scheduler& scheduler, int32_t vocab_size, std::function<void()> wake);

  bool empty() const { return choices_.empty(); }
  bool contains(SequenceId id) const { return choices_.contains(id); }

  // These three make jobs, which wait for `flush`.
  void add(SequenceId id, std::unique_ptr<TokenConstraint> constraint);
  void follow(SequenceId id, Event event);
  void look_ahead(const Draw& draw);
  void flush() { workers_.post(std::exchange(unposted_, {})); }

  // Its events that were kept back are lost.
  void remove(SequenceId id);

  // Takes in finished jobs, waiting until the deadline for those of the draws. Returns the events that they release. A
  // choice is removed with its last.
  std::vector<Event> collect(std::span<const Draw> draws = {}, Clock::time_point deadline = {});

  // If the choice's masks are not ready, drops its draw, and pauses it until they are.
  bool postpone_if_late(SequenceId id);
  // Appends `own`, the draw's other edits, with the masks added.
  void add_edits(const Draw& draw, const RowEdits& own, RowEdits& edits) const;

 private:
  struct Choice {
    std::shared_ptr<TokenConstraint> constraint;
    int32_t num_jobs = 0;
    std::vector<Event> unconfirmed;
    std::vector<uint32_t> masks;  // for the next token, and then for what follows each draft that is allowed
  };

  MaskJob& new_job(SequenceId id);
  void take(MaskJob& job, std::vector<Event>& released);

  Scheduler& scheduler_;
  int32_t num_mask_words_;
  std::unordered_map<SequenceId, Choice> choices_;
  std::list<MaskJob> unposted_;
  MaskWorkers workers_;
};

}  // namespace tessera
