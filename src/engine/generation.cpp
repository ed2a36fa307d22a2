// A request's events are kept in order; `next`, `wait` and the callback each read them at their own pace.
#include <utility>

#include "base/format.h"
#include "engine/generation_state.h"
#include "engine/timeout.h"

namespace tessera {
namespace {

using detail::GenerationState;

void throw_if_failed(const Event& event) {
  if (event.finish == FinishReason::error) throw Error(event.error);
}

void check_may_wait(const GenerationState& state) {
  if (std::this_thread::get_id() != state.callback_thread || state.is_over() || !state.on_event) return;
  fail("a callback waited for a generation that has a callback, which can only run after it. Wait on another thread.");
}

void drop(const std::shared_ptr<GenerationState>& state) {
  if (!state) return;
  std::shared_ptr<const std::function<void(const Event&)>> retired;  // destroyed without the lock
  std::unique_lock lock(state->mutex);
  retired.swap(state->on_event);
  state->cancel(state->id);
  if (std::this_thread::get_id() == state->callback_thread) return;
  state->changed.wait(lock, [&] { return !state->is_telling; });
}

}  // namespace

void CallbackThread::post(std::shared_ptr<GenerationState> generation) {
  const std::scoped_lock lock(mutex_);
  due_.push_back(std::move(generation));
  changed_.notify_one();
}

void CallbackThread::finish() {
  {
    const std::scoped_lock lock(mutex_);
    is_finishing_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void CallbackThread::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_finishing_ || !due_.empty(); });
    if (due_.empty()) return;
    const auto batch = std::exchange(due_, {});
    lock.unlock();
    for (const auto& generation : batch) generation->tell();
  }
}

std::shared_ptr<GenerationState> GenerationState::make(int32_t num_choices, std::function<void(const Event&)> on_event,
                                                       CallbackThread& callbacks,
                                                       std::function<void(RequestId)> cancel_request) {
  auto made = std::make_shared<GenerationState>();
  made->cancel_request = std::move(cancel_request);
  made->callback_thread = callbacks.id();
  made->num_open = num_choices;
  if (on_event) made->on_event = std::make_shared<const std::function<void(const Event&)>>(std::move(on_event));
  made->queue = std::make_shared<EventQueue>([weak = std::weak_ptr(made), &callbacks] {
    const std::shared_ptr<GenerationState> state = weak.lock();
    if (!state) return;
    const std::scoped_lock lock(state->mutex);
    for (Event& event : state->queue->poll()) {
      if (event.finish != FinishReason::none) --state->num_open;
      state->events.push_back(std::move(event));
    }
    if (state->on_event) callbacks.post(state);
    state->changed.notify_all();
  });
  return made;
}

// It stops at the events that there were when it began, so that a slow callback leaves the others their turn.
void GenerationState::tell() {
  std::unique_lock lock(mutex);
  for (const size_t num_due = events.size(); on_event && num_told < num_due; ++num_told) {
    const Event& event = events[num_told];
    auto callback = on_event;
    is_telling = true;
    lock.unlock();
    std::exception_ptr failure;
    try {
      (*callback)(event);
    } catch (...) {
      failure = std::current_exception();
    }
    if (failure) {
      const std::scoped_lock failing(mutex);
      callback_failure = std::exchange(failure, nullptr);
      on_event.reset();
      cancel(event.request);
    }
    callback.reset();  // what it captured may be destroyed here, and may call anything
    lock.lock();
    is_telling = false;
  }
  changed.notify_all();
}

void GenerationState::cancel(RequestId request) const {
  if (num_open > 0) cancel_request(request);
}

Generation& Generation::operator=(Generation&& other) noexcept {
  if (this != &other) drop(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Generation::~Generation() { drop(std::exchange(state_, nullptr)); }

RequestId Generation::id() const { return state_->id; }

std::optional<Event> Generation::next() {
  GenerationState& state = *state_;
  std::unique_lock lock(state.mutex);
  state.changed.wait(lock, [&] { return state.num_read < state.events.size() || state.num_open == 0; });
  if (state.num_read == state.events.size()) return {};
  const Event& event = state.events[state.num_read++];
  lock.unlock();
  throw_if_failed(event);
  return event;
}

void append(GeneratedChoice& choice, const Event& event) {
  choice.finish = event.finish;
  if (!event.token) return;
  choice.tokens.push_back(*event.token);
  if (event.scores) choice.scores.push_back(*event.scores);
  choice.cumulative_logprob = event.cumulative_logprob;
  choice.beam_score = event.beam_score;
  choice.logits.insert(choice.logits.end(), event.logits.begin(), event.logits.end());
}

GenerationResult Generation::wait() const {
  GenerationState& state = *state_;
  {
    std::unique_lock lock(state.mutex);
    check_may_wait(state);
    state.changed.wait(lock, [&] { return state.is_over(); });
    if (state.callback_failure) std::rethrow_exception(state.callback_failure);
  }
  GenerationResult result;
  for (const Event& event : state.events) {
    throw_if_failed(event);
    if (event.choice >= std::ssize(result.choices)) result.choices.resize(event.choice + 1);
    append(result.choices[event.choice], event);
    if (event.prompt_scores) result.prompt_scores = event.prompt_scores;
    if (event.context_logits) result.context_logits = event.context_logits;
    if (event.token) result.num_cached_tokens = event.num_cached_tokens;
  }
  return result;
}

bool Generation::wait_for(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, within_clock(timeout), [&] { return state_->is_over(); });
}

void Generation::cancel() {
  const std::scoped_lock lock(state_->mutex);
  state_->cancel(state_->id);
}

}  // namespace tessera
