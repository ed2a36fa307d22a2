// What lies behind a Generation, and the thread that runs their callbacks.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "tessera/generation.h"

namespace tessera {

// Joins a choice's next event to it.
void append(GeneratedChoice& choice, const Event& event);

// The step thread only leaves events and posts here, so a slow callback never holds up a step.
class CallbackThread {
 public:
  ~CallbackThread() { finish(); }

  std::thread::id id() const { return id_; }
  void post(std::shared_ptr<detail::GenerationState> generation);
  // Runs the callbacks that are due, and ends the thread.
  void finish();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<detail::GenerationState>> due_;
  bool is_finishing_ = false;
  std::thread thread_{[this] { run(); }};
  const std::thread::id id_ = thread_.get_id();
};

struct detail::GenerationState {
  // `cancel_request` is called only while a choice is open, and so while the engine's step thread lives.
  static std::shared_ptr<GenerationState> make(int32_t num_choices, std::function<void(const Event&)> on_event,
                                               CallbackThread& callbacks,
                                               std::function<void(RequestId)> cancel_request);

  // Gives the callback the events that it has not had.
  void tell();
  // These two need the lock.
  void cancel(RequestId request) const;
  bool is_over() const { return num_open == 0 && (!on_event || num_told == events.size()); }

  std::shared_ptr<EventQueue> queue;
  std::function<void(RequestId)> cancel_request;
  std::thread::id callback_thread;
  RequestId id = 0;  // the callback may run before it is set

  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  std::shared_ptr<const std::function<void(const Event&)>> on_event;  // null once it has thrown or been dropped
  std::deque<Event> events;                                           // none ever moves or changes
  int32_t num_open = 0;
  size_t num_read = 0;
  size_t num_told = 0;
  bool is_telling = false;
  std::exception_ptr callback_failure;
};

}  // namespace tessera
