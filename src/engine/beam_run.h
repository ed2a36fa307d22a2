// Runs one request's beam search on the scheduler's sequences.
#pragma once

#include <vector>

#include "engine/arrival.h"
#include "schedule/scheduler.h"

namespace tessera {

// Its beams need not share a step: the search advances when the last of them has reported.
class BeamRun {
 public:
  BeamRun(RequestId request, BeamOptions options, LogitEditor editor);

  LogitEditor& editor_of(SequenceId id) { return editors_[index_of(id)]; }

  // Takes a beam's candidates, and returns whether the search is over.
  bool report(SequenceEvent event, Scheduler& scheduler);
  // Takes its beams out of the scheduler.
  void cancel(Scheduler& scheduler) const;
  // Ends the search, with its running beams as hypotheses.
  void cut_short() { search_.cut_short(); }

  std::span<const Continuation> running() const { return running_; }
  std::vector<Hypothesis> hypotheses() const { return search_.hypotheses(); }
  // The first report, which has what there is to say of the prompt.
  const SequenceEvent& opening() const { return *opening_; }

 private:
  SequenceId first_id_;
  BeamSearch search_;
  std::vector<Continuation> running_;  // empty until the first advance
  std::vector<LogitEditor> editors_;   // one for each running beam
  std::vector<SequenceEvent> reports_{1};
  size_t num_reports_ = 0;
  std::optional<SequenceEvent> opening_;
};

}  // namespace tessera
