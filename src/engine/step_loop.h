// The step thread. It alone touches the scheduler and the runner; other threads leave it notes under one lock.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "engine/engine.h"
#include "engine/logit_editor.h"
#include "runner/runner.h"
#include "schedule/scheduler.h"

namespace tessera {

// A request that has been validated.
struct Arrival {
  RequestId id = 0;
  std::vector<int32_t> prompt;
  SequenceOptions options;
  int32_t num_choices = 1;
  std::vector<LogitEditor> editors;  // one for each choice, or none
  std::shared_ptr<EventQueue> events;
};

class StepLoop {
 public:
  StepLoop(Runner& runner, const SchedulerOptions& options, int plans_outstanding,
           std::function<void(const StepRecord&)> on_step);
  ~StepLoop();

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
  bool read_inbox();
  void open(Arrival& arrival);
  bool launch_step();
  void collect_edits();
  void finish_step();
  void follow(LogitEditor& editor, Event& event);
  void end(SequenceId id, FinishReason finish, std::string error = {});
  void deliver();
  void close(const std::optional<std::string>& failure);

  // The step thread's.
  Runner& runner_;
  Scheduler scheduler_;
  const int plans_outstanding_;
  const std::function<void(const StepRecord&)> on_step_;
  std::unordered_map<SequenceId, std::shared_ptr<EventQueue>> open_;  // a sequence for each choice
  std::unordered_map<SequenceId, LogitEditor> editors_;               // of those that need one
  LogitEdits edits_;
  std::deque<std::pair<Clock::time_point, StepRecord>> launched_;  // with the time of planning
  Clock::time_point last_finished_at_;
  std::vector<Event> outbox_;

  // Shared.
  mutable std::mutex mutex_;
  std::condition_variable inbox_changed_;
  std::vector<Arrival> arrivals_;
  std::vector<Cancellation> cancellations_;
  RequestId last_id_ = 0;
  bool stopping_ = false;
  std::optional<std::string> failure_;
  EngineStatistics statistics_;  // its `num_waiting` and `last_progress` count arrivals too

  std::thread thread_;  // last, so that it starts with the rest in place
};

}  // namespace tessera
