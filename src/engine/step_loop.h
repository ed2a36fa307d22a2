// The step thread. It alone touches the scheduler and the runner; other threads leave it notes under one lock.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/decoder.h"
#include "runner/step_runner.h"
#include "schedule/scheduler.h"

namespace tessera {

struct StepLoopOptions {
  SchedulerOptions scheduler;
  DecoderOptions decoder;
  int plans_outstanding = 1;
  std::function<void(const StepRecord&)> on_step;
};

class StepLoop {
 public:
  StepLoop(StepRunner& runner, const StepLoopOptions& options);
  ~StepLoop();
  // Ends the open requests as cancelled, and the thread. Later requests are refused.
  void stop();

  // Gives each arrival its id.
  std::vector<RequestId> submit(std::vector<Arrival> arrivals);
  // Every choice, unless one is given.
  void cancel(RequestId id, std::optional<int32_t> choice);
  EngineStatistics statistics() const;
  void check_health() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Cancellation {
    RequestId request = 0;
    std::optional<int32_t> choice;
  };

  void run();
  void wake();
  bool read_inbox(bool is_idle);
  bool advance();
  void launch_step(const StepPlan& plan);
  void finish_step();
  void finish_all_steps();
  void deliver();
  void close(const std::optional<std::string>& failure);

  // Shared. These come first, since the decoder's workers call `wake` until it is destroyed.
  mutable std::mutex mutex_;
  std::condition_variable inbox_changed_;
  std::vector<Arrival> arrivals_;
  std::vector<Cancellation> cancellations_;
  RequestId last_id_ = 0;
  bool woken_ = false;
  bool stopping_ = false;
  std::optional<std::string> failure_;
  EngineStatistics statistics_;  // its `num_waiting` and `last_progress` count arrivals too

  // The step thread's.
  StepRunner& runner_;
  Scheduler scheduler_;
  Outbox outbox_;
  Decoder decoder_;
  const int plans_outstanding_;
  const bool is_pipeline_;  // then no step has a sequence whose token an outstanding one samples
  const std::function<void(const StepRecord&)> on_step_;
  std::deque<std::pair<Clock::time_point, StepRecord>> launched_;  // with the time of planning
  Clock::time_point last_finished_at_;

  std::thread thread_;  // last, so that it starts with the rest in place
};

}  // namespace tessera
