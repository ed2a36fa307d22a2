// Has every rank's runner execute rank 0's plans. All ranks of the last stage sample, from the same logits and so to
// the same tokens; the first of them reports.
#pragma once

#include "model/world.h"
#include "ops/collectives.h"
#include "ranks/job.h"
#include "runner/runner.h"

namespace tessera {

// What one rank executes steps with.
struct RankRunner {
  Job& job;
  World world;
  Runner& runner;
  Collectives& collectives;
};

// Rank 0's side. Any exception fails the job.
class Leader final : public StepRunner {
 public:
  explicit Leader(const RankRunner& own) : own_(own) {}
  // Makes `follow_steps` return in the other ranks.
  ~Leader() override;

  void launch(const StepPlan& plan) override;
  void launch_forward(const StepPlan& plan) override;
  void launch_sampling(const StepPlan& plan, const RowEdits& edits, std::span<const Judgement> judgements) override;
  StepResult wait() override;
  int num_outstanding() const override { return num_outstanding_; }

 private:
  void guard(const std::function<void()>& work);
  void give(const Message& order, int32_t first_rank, int32_t end_rank);

  RankRunner own_;
  int num_outstanding_ = 0;
  bool awaits_sampling_ = false;
};

// The side of every other rank.
void follow_steps(const RankRunner& own);

}  // namespace tessera
