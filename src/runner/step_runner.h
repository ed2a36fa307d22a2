// What the step loop needs of whatever executes its plans: one runner, or those of all the ranks.
#pragma once

#include <span>

#include "schedule/row_edits.h"
#include "schedule/step.h"

namespace tessera {

class StepRunner {
 public:
  virtual ~StepRunner() = default;

  // Enqueues a step that is not empty and keeps to the memory plan's limits. Rows are below `limits.max_slices`.
  virtual void launch(const StepPlan& plan) = 0;
  // The same in two halves, so that edits can be made from earlier steps' tokens while the forward pass runs. Only
  // `wait` may come between them, and the step is outstanding from the second on.
  virtual void launch_forward(const StepPlan& plan) = 0;
  virtual void launch_sampling(const StepPlan& plan, const RowEdits& edits, std::span<const Judgement> judgements) = 0;
  // Blocks until the oldest outstanding step is done.
  virtual StepResult wait() = 0;
  virtual int num_outstanding() const = 0;
};

}  // namespace tessera
