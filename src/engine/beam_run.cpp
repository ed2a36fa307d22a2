// Beams branch in three places at once: the search, the scheduler and the editors.
#include "engine/beam_run.h"

#include <algorithm>
#include <utility>

namespace tessera {

BeamRun::BeamRun(RequestId request, BeamOptions options, LogitEditor editor)
    : first_id_(sequence_of(request, 0)), search_(std::move(options)) {
  editors_.push_back(std::move(editor));
}

bool BeamRun::report(SequenceEvent event, Scheduler& scheduler) {
  if (!opening_) opening_ = event;
  const int32_t beam = index_of(event.id);
  reports_[beam] = std::move(event);
  if (++num_reports_ < reports_.size()) return false;

  std::vector<BeamRow> rows;
  rows.reserve(reports_.size());
  for (const SequenceEvent& each : reports_) rows.push_back({each.candidates, each.scores ? &*each.scores : nullptr});
  std::vector<Continuation> next = search_.advance(rows);
  if (next.empty()) return true;

  scheduler.branch(first_id_, static_cast<int32_t>(reports_.size()), next);
  std::vector<LogitEditor> editors;
  editors.reserve(next.size());
  for (auto child = next.begin(); child != next.end(); ++child) {
    LogitEditor& parent = editors_[child->parent];
    if (std::ranges::find(child + 1, next.end(), child->parent, &Continuation::parent) == next.end()) {
      editors.push_back(std::move(parent));
    } else {
      editors.push_back(parent);
    }
    editors.back().accept(child->token);
  }
  editors_ = std::move(editors);
  reports_.resize(next.size());
  num_reports_ = 0;
  running_ = std::move(next);
  return false;
}

void BeamRun::cancel(Scheduler& scheduler) const {
  for (size_t beam = 0; beam < reports_.size(); ++beam) scheduler.cancel(first_id_ + beam);
}

}  // namespace tessera
