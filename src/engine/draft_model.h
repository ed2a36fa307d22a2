// Has a smaller model continue sequences, through a scheduler and a runner of its own.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "runner/runner.h"
#include "schedule/scheduler.h"

namespace tessera {

// It keeps a copy of each sequence, paused between rounds, and truncates it where the larger model went another way.
class DraftModel {
 public:
  DraftModel(Runner& runner, const SchedulerOptions& options, int32_t vocab_size);

  // Up to `count` tokens to follow each sequence. One that is too long for this model, or whose prompt it has yet to
  // finish reading, gets fewer or none.
  std::unordered_map<SequenceId, std::vector<int32_t>> draft(std::span<const Sequence* const> sequences, int32_t count);
  void forget(SequenceId id) { scheduler_.cancel(id); }

 private:
  bool catch_up(const Sequence& sequence, int32_t count);

  Runner& runner_;
  Scheduler scheduler_;
  int32_t max_context_;
  int32_t vocab_size_;
};

}  // namespace tessera
