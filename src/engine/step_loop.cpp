// Launches steps until enough are outstanding, then commits the oldest and delivers its tokens.
#include "engine/step_loop.h"

#include <algorithm>

#include "base/format.h"

namespace tessera {
namespace {

SequenceId sequence_of(RequestId request, int32_t choice) { return request * max_choices + choice; }

Event event_for(SequenceId id) {
  return {.request = id / max_choices, .choice = static_cast<int32_t>(id % max_choices)};
}

std::string constraint_failure(const std::exception& error) {
  return format_text("the answer cannot keep to its format: {}", error.what());
}

}  // namespace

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
  const std::vector<Cancellation> cancellations = std::exchange(cancellations_, {});
  lock.unlock();

  for (Arrival& arrival : arrivals) {
    open(arrival);
    scheduler_.add(sequence_of(arrival.id, 0), std::move(arrival.prompt), std::move(arrival.options),
                   arrival.num_choices);
  }
  for (const auto& [request, only_choice] : cancellations) {
    for (int32_t choice = 0; choice < max_choices; ++choice) {
      const SequenceId id = sequence_of(request, choice);
      if (choice == only_choice.value_or(choice) && scheduler_.cancel(id)) end(id, FinishReason::cancelled);
    }
  }
  deliver();
  return true;
}

void StepLoop::open(Arrival& arrival) {
  for (int32_t choice = 0; choice < arrival.num_choices; ++choice) {
    const SequenceId id = sequence_of(arrival.id, choice);
    open_.emplace(id, arrival.events);
    if (!arrival.editors.empty()) editors_.emplace(id, std::move(arrival.editors[choice]));
  }
}

bool StepLoop::launch_step() {
  const Clock::time_point now = Clock::now();
  const StepPlan& plan = scheduler_.plan();
  if (plan.empty()) return false;
  launched_.emplace_back(now, StepRecord{.num_tokens = static_cast<int32_t>(plan.tokens.size()),
                                         .num_sequences = static_cast<int32_t>(plan.slices.size()),
                                         .num_decodes = scheduler_.num_planned_decodes()});
  const auto has_editor = [this](SequenceId id) { return editors_.contains(id); };
  if (editors_.empty() || std::ranges::none_of(scheduler_.planned_samples(), has_editor)) {
    runner_.launch(plan);
    return true;
  }
  // Edits depend on every token before them. The device has the forward pass to do while those are read.
  runner_.launch_forward(plan);
  while (runner_.num_outstanding() > 0) finish_step();
  collect_edits();
  runner_.launch_sampling(plan, edits_);
  if (!outbox_.empty()) deliver();
  return true;
}

void StepLoop::collect_edits() {
  edits_.deltas.clear();
  edits_.masked_rows.clear();
  edits_.masks.clear();
  const std::vector<SequenceId>& sampled = scheduler_.planned_samples();
  for (int32_t row = 0; row < std::ssize(sampled); ++row) {
    const auto editor = editors_.find(sampled[row]);
    if (editor == editors_.end()) continue;
    try {
      editor->second.add_edits(row, edits_);
    } catch (const std::exception& error) {
      scheduler_.cancel(sampled[row]);
      end(sampled[row], FinishReason::error, constraint_failure(error));
      outbox_.back().constraint_failed = true;
    }
  }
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
    Event& event = outbox_.emplace_back(event_for(happened.id));
    event.finish = happened.finish;
    event.num_cached_tokens = happened.num_cached_tokens;
    event.time = record.finished_at;
    event.scores = happened.scores;
    event.prompt_scores = happened.prompt_scores;
    if (happened.finish == FinishReason::error) {
      event.error =
          "the model's logits are not finite. With fp16 that is usually an overflow: use --dtype bf16. Otherwise check "
          "the weights.";
    } else if (happened.token != no_token) {
      event.token = happened.token;
      if (const auto editor = editors_.find(happened.id); editor != editors_.end()) follow(editor->second, event);
    }
  }
  deliver();
}

// Shows the event's token to its editor, whose constraint may end the choice or fail it.
void StepLoop::follow(LogitEditor& editor, Event& event) {
  try {
    if (!editor.accept(*event.token)) return;
    event.finish = FinishReason::stop;
  } catch (const std::exception& error) {
    event = {.request = event.request,
             .choice = event.choice,
             .finish = FinishReason::error,
             .time = event.time,
             .error = constraint_failure(error),
             .constraint_failed = true};
  }
  scheduler_.cancel(sequence_of(event.request, event.choice));
}

// The last event of a choice that the scheduler no longer has.
void StepLoop::end(SequenceId id, FinishReason finish, std::string error) {
  Event& event = outbox_.emplace_back(event_for(id));
  event.finish = finish;
  event.time = Clock::now();
  event.error = std::move(error);
}

// Statistics go first, so that a consumer never sees ones older than its events. Neighbours in the outbox that share
// a queue are pushed together.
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
                   .last_progress = last_progress};
  }
  std::shared_ptr<EventQueue> queue;
  std::vector<Event> neighbours;
  for (Event& event : outbox_) {
    const auto request = open_.find(sequence_of(event.request, event.choice));
    if (request->second != queue) {
      if (queue) queue->push(neighbours);
      queue = request->second;
    }
    if (event.finish != FinishReason::none) {
      editors_.erase(request->first);
      open_.erase(request);
    }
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
    for (Arrival& arrival : std::exchange(arrivals_, {})) open(arrival);
  }
  outbox_.clear();
  for (const auto& [id, queue] : open_) {
    scheduler_.cancel(id);
    end(id, failure ? FinishReason::error : FinishReason::cancelled, failure.value_or(""));
  }
  deliver();
}

}  // namespace tessera
