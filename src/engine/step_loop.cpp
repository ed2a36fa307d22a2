// Launches steps until enough are outstanding, then commits the oldest and delivers its tokens.
#include "engine/step_loop.h"

#include <algorithm>

#include "base/format.h"

namespace tessera {

StepLoop::StepLoop(Runner& runner, const SchedulerOptions& options, int plans_outstanding,
                   std::function<void(const StepRecord&)> on_step)
    : runner_(runner),
      scheduler_(options),
      plans_outstanding_(plans_outstanding),
      on_step_(std::move(on_step)),
      thread_([this] { run(); }) {}

StepLoop::~StepLoop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  inbox_changed_.notify_one();
  thread_.join();
}

std::vector<RequestId> StepLoop::submit(std::vector<Arrival> arrivals) {
  std::vector<RequestId> ids;
  ids.reserve(arrivals.size());
  {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(*failure_);
    for (Arrival& arrival : arrivals) {
      arrival.id = ids.emplace_back(++last_id_);
      arrivals_.push_back(std::move(arrival));
    }
  }
  inbox_changed_.notify_one();
  return ids;
}

void StepLoop::cancel(RequestId id) {
  {
    const std::lock_guard lock(mutex_);
    cancellations_.push_back(id);
  }
  inbox_changed_.notify_one();
}

EngineStatistics StepLoop::statistics() const {
  const std::lock_guard lock(mutex_);
  EngineStatistics statistics = statistics_;
  statistics.num_waiting += static_cast<int32_t>(arrivals_.size());
  return statistics;
}

void StepLoop::check_health() const {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
}

void StepLoop::run() {
  try {
    while (read_inbox()) {
      const bool launched = launch_step();
      const int num_outstanding = runner_.num_outstanding();
      if (num_outstanding == plans_outstanding_ || (!launched && num_outstanding > 0)) finish_step();
    }
    while (runner_.num_outstanding() > 0) finish_step();
    close(std::nullopt);
  } catch (const std::exception& error) {
    close(format_text("the engine has stopped and must be started again: {}", error.what()));
  }
}

// Sleeps while there is nothing to do. Returns false when it is time to stop.
bool StepLoop::read_inbox() {
  std::unique_lock lock(mutex_);
  if (open_.empty() && runner_.num_outstanding() == 0) {
    inbox_changed_.wait(lock, [this] { return stopping_ || !arrivals_.empty() || !cancellations_.empty(); });
  }
  if (stopping_) return false;
  if (arrivals_.empty() && cancellations_.empty()) return true;
  std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  const std::vector<RequestId> cancellations = std::exchange(cancellations_, {});
  statistics_.num_waiting += static_cast<int32_t>(arrivals.size());
  lock.unlock();

  for (Arrival& arrival : arrivals) {
    open_.emplace(arrival.id, std::move(arrival.events));
    scheduler_.add(arrival.id, std::move(arrival.prompt), std::move(arrival.options));
  }
  for (const RequestId id : cancellations) {
    if (scheduler_.cancel(id))
      outbox_.push_back({.request = id, .finish = FinishReason::cancelled, .time = Clock::now()});
  }
  deliver();
  return true;
}

bool StepLoop::launch_step() {
  const Clock::time_point now = Clock::now();
  const StepPlan& plan = scheduler_.plan();
  if (plan.empty()) return false;
  launched_.emplace_back(now, StepRecord{.num_tokens = static_cast<int32_t>(plan.tokens.size()),
                                         .num_sequences = static_cast<int32_t>(plan.slices.size()),
                                         .num_decodes = scheduler_.num_planned_decodes()});
  runner_.launch(plan);
  return true;
}

void StepLoop::finish_step() {
  const StepResult result = runner_.wait();
  auto [planned_at, record] = launched_.front();
  launched_.pop_front();
  record.finished_at = Clock::now();
  record.duration = record.finished_at - std::max(planned_at, last_finished_at_);
  last_finished_at_ = record.finished_at;
  if (on_step_) on_step_(record);

  for (const SequenceEvent& happened : scheduler_.commit(result)) {
    Event& event = outbox_.emplace_back(Event{.request = happened.id,
                                              .finish = happened.finish,
                                              .num_cached_tokens = happened.num_cached_tokens,
                                              .time = record.finished_at});
    if (happened.finish == FinishReason::error) {
      event.error =
          "the model's logits are not finite. With fp16 that is usually an overflow: use --dtype bf16. Otherwise check "
          "the weights.";
    } else {
      event.token = happened.token;
    }
  }
  deliver();
}

// Statistics go first, so that a consumer never sees ones older than its events. Neighbours in the outbox that share
// a queue are pushed together.
void StepLoop::deliver() {
  {
    const SchedulerCounters& counters = scheduler_.counters();
    const std::lock_guard lock(mutex_);
    statistics_ = {.num_waiting = scheduler_.num_waiting(),
                   .num_running = scheduler_.num_running(),
                   .num_used_pages = scheduler_.num_used_pages(),
                   .num_steps = counters.num_steps,
                   .num_computed_tokens = counters.num_computed_tokens,
                   .num_cached_tokens = counters.num_cached_tokens,
                   .num_generated_tokens = counters.num_generated_tokens,
                   .num_preemptions = counters.num_preemptions};
  }
  std::shared_ptr<EventQueue> queue;
  std::vector<Event> neighbours;
  for (Event& event : outbox_) {
    const auto request = open_.find(event.request);
    if (request->second != queue) {
      if (queue) queue->push(neighbours);
      queue = request->second;
    }
    if (event.finish != FinishReason::none) open_.erase(request);
    neighbours.push_back(std::move(event));
  }
  if (queue) queue->push(neighbours);
  outbox_.clear();
}

// Ends every request, even those that the scheduler has not seen: with the failure if there is one, else as cancelled.
void StepLoop::close(const std::optional<std::string>& failure) {
  {
    const std::lock_guard lock(mutex_);
    failure_ = failure;
    for (Arrival& arrival : std::exchange(arrivals_, {})) open_.emplace(arrival.id, std::move(arrival.events));
  }
  outbox_.clear();
  for (const auto& [id, queue] : open_) {
    scheduler_.cancel(id);
    outbox_.push_back({.request = id,
                       .finish = failure ? FinishReason::error : FinishReason::cancelled,
                       .time = Clock::now(),
                       .error = failure.value_or("")});
  }
  deliver();
}

}  // namespace tessera
