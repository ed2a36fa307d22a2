// Launches steps until enough are outstanding, then commits the oldest and delivers its tokens.
#include "engine/step_loop.h"

#include <algorithm>

#include "base/format.h"

namespace tessera {

StepLoop::StepLoop(StepRunner& runner, const StepLoopOptions& options)
    : runner_(runner),
      scheduler_(options.scheduler),
      decoder_(scheduler_, outbox_, options.decoder, [this] { wake(); }),
      plans_outstanding_(options.plans_outstanding),
      is_pipeline_(options.scheduler.num_stages > 1),
      on_step_(options.on_step),
      thread_([this] { run(); }) {}

StepLoop::~StepLoop() { stop(); }

void StepLoop::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  inbox_changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

std::vector<RequestId> StepLoop::submit(std::vector<Arrival> arrivals) {
  std::vector<RequestId> ids;
  ids.reserve(arrivals.size());
  {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(*failure_);
    if (stopping_) fail("the engine is being destroyed, and takes no more requests.");
    for (Arrival& arrival : arrivals) {
      arrival.id = ids.emplace_back(++last_id_);
      statistics_.num_waiting += arrival.num_choices;
      if (!statistics_.last_progress) statistics_.last_progress = Clock::now();
      arrivals_.push_back(std::move(arrival));
    }
  }
  inbox_changed_.notify_one();
  return ids;
}

void StepLoop::cancel(RequestId id, std::optional<int32_t> choice) {
  {
    const std::lock_guard lock(mutex_);
    if (id > last_id_) return;  // it could come to name a later request, or wrap around to an open one's sequences
    cancellations_.push_back({id, choice});
  }
  inbox_changed_.notify_one();
}

EngineStatistics StepLoop::statistics() const {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

void StepLoop::check_health() const {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
}

void StepLoop::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  inbox_changed_.notify_one();
}

void StepLoop::run() {
  try {
    for (bool is_idle = true; read_inbox(is_idle);) is_idle = !advance();
    finish_all_steps();
    close(std::nullopt);
  } catch (const std::exception& error) {
    close(format_text("the engine has stopped and must be started again: {}", error.what()));
  }
}

// If idle, sleeps until there is news. Returns false when it is time to stop.
bool StepLoop::read_inbox(bool is_idle) {
  std::unique_lock lock(mutex_);
  const auto has_notes = [this] { return !arrivals_.empty() || !cancellations_.empty(); };
  if (is_idle) inbox_changed_.wait(lock, [&] { return stopping_ || woken_ || has_notes(); });
  woken_ = false;
  if (stopping_) return false;
  if (!has_notes()) return true;
  std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  const std::vector<Cancellation> cancellations = std::exchange(cancellations_, {});
  lock.unlock();

  std::vector<std::function<void()>> uploads;  // once all are open, so that a failure reaches them
  for (Arrival& arrival : arrivals) {
    if (arrival.upload_table) uploads.push_back(std::exchange(arrival.upload_table, nullptr));
    decoder_.open(std::move(arrival));
  }
  for (const auto& upload : uploads) upload();
  for (const auto& [request, only_choice] : cancellations) {
    for (int32_t choice = 0; choice < max_choices; ++choice) {
      if (choice == only_choice.value_or(choice)) decoder_.end(sequence_of(request, choice), FinishReason::cancelled);
    }
  }
  deliver();
  return true;
}

// Returns false if there was nothing to do.
bool StepLoop::advance() {
  const Clock::time_point now = Clock::now();
  decoder_.prepare_plan();
  if (!outbox_.empty()) deliver();
  const StepPlan& plan = scheduler_.plan();
  if (plan.empty()) {
    if (runner_.num_outstanding() == 0) return false;
    finish_step();
    return true;
  }
  launched_.emplace_back(now, StepRecord{.num_tokens = static_cast<int32_t>(plan.tokens.size()),
                                         .num_sequences = static_cast<int32_t>(plan.slices.size()),
                                         .num_decodes = scheduler_.num_planned_decodes()});
  launch_step(plan);
  if (!is_pipeline_ && decoder_.wants_tokens(scheduler_.planned_draws())) finish_all_steps();
  if (runner_.num_outstanding() == plans_outstanding_) finish_step();
  return true;
}

void StepLoop::launch_step(const StepPlan& plan) {
  if (!decoder_.begin_draws(scheduler_.planned_draws())) {
    runner_.launch(plan);
    return;
  }
  // Edits depend on every token before them. The device has the forward pass to do while those are read.
  runner_.launch_forward(plan);
  if (!is_pipeline_) finish_all_steps();
  const SamplingInputs& inputs = decoder_.sampling_inputs(scheduler_.planned_draws());
  runner_.launch_sampling(plan, inputs.edits, inputs.judgements);
  if (!outbox_.empty()) deliver();
}

void StepLoop::finish_step() {
  StepResult result = runner_.wait();
  auto [planned_at, record] = launched_.front();
  launched_.pop_front();
  record.finished_at = Clock::now();
  record.duration = record.finished_at - std::max(planned_at, last_finished_at_);
  last_finished_at_ = record.finished_at;
  if (on_step_) on_step_(record);
  decoder_.take(scheduler_.commit(std::move(result)), record.finished_at);
  deliver();
}

void StepLoop::finish_all_steps() {
  while (runner_.num_outstanding() > 0) finish_step();
}

// Statistics go first, so that a consumer never sees ones older than its events.
void StepLoop::deliver() {
  {
    const SchedulerCounters& counters = scheduler_.counters();
    const std::lock_guard lock(mutex_);
    int32_t num_waiting = scheduler_.num_waiting();
    for (const Arrival& arrival : arrivals_) num_waiting += arrival.num_choices;
    std::optional<Clock::time_point> last_progress;
    if (num_waiting + scheduler_.num_running() > 0) {
      last_progress = std::max(statistics_.last_progress.value_or(last_finished_at_), last_finished_at_);
    }
    statistics_ = {.num_waiting = num_waiting,
                   .num_running = scheduler_.num_running(),
                   .num_used_pages = scheduler_.num_used_pages(),
                   .num_steps = counters.num_steps,
                   .num_computed_tokens = counters.num_computed_tokens,
                   .num_cached_tokens = counters.num_cached_tokens,
                   .num_generated_tokens = counters.num_generated_tokens,
                   .num_preemptions = counters.num_preemptions,
                   .num_prompt_tokens = counters.num_prompt_tokens,
                   .num_draft_tokens = counters.num_draft_tokens,
                   .num_accepted_draft_tokens = counters.num_accepted_draft_tokens,
                   .last_progress = last_progress};
  }
  outbox_.deliver();
}

// Ends every request, even those that the scheduler has not seen: with the failure if there is one, else as cancelled.
void StepLoop::close(const std::optional<std::string>& failure) {
  {
    const std::lock_guard lock(mutex_);
    failure_ = failure;
    for (const Arrival& arrival : std::exchange(arrivals_, {})) outbox_.open(arrival);
  }
  for (const SequenceId id : outbox_.open_choices()) {
    decoder_.end(id, failure ? FinishReason::error : FinishReason::cancelled, failure.value_or(""));
  }
  deliver();
}

}  // namespace tessera
