// Carries tokens from the step thread to a consumer. Any number of requests can share one queue.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "schedule/finish_reason.h"

namespace tessera {

using RequestId = uint64_t;

// A request's events come in order, and its last one, alone, has a finish reason.
struct Event {
  RequestId request = 0;
  std::optional<int32_t> token;  // absent if it was cancelled or failed; a stop token is reported like any other
  FinishReason finish = FinishReason::none;
  int32_t num_cached_tokens = 0;               // of the prompt, found in the prefix cache
  std::chrono::steady_clock::time_point time;  // when the engine learnt of it
  std::string error;                           // for FinishReason::error
};

// Thread-safe and unbounded, so a slow consumer never holds up the engine.
class EventQueue {
 public:
  // Blocks until there are events or `wake` is called, and takes all that there are.
  std::vector<Event> wait();
  // The same, but gives up after `timeout`.
  std::vector<Event> wait_for(std::chrono::milliseconds timeout);
  // Makes the current wait, or else the next one, return even with no events.
  void wake();

  // Moves the events in, and leaves `events` empty.
  void push(std::vector<Event>& events);

 private:
  bool ready() const { return woken_ || !events_.empty(); }
  std::vector<Event> take();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> events_;
  bool woken_ = false;
};

}  // namespace tessera
