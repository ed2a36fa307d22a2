// Carries tokens from the step thread to a consumer. Any number of requests can share one queue.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tessera/tokens.h"

namespace tessera {

using RequestId = uint64_t;

// Each choice's events come in order, and its last one, alone, has a finish reason. A request is over when all of its
// choices are, and each is cancelled or fails by itself.
struct Event {
  RequestId request = 0;
  int32_t choice = 0;
  std::optional<int32_t> token;  // absent if cancelled, failed or max_tokens is 0; a stop token comes like any other
  FinishReason finish = FinishReason::none;
  int32_t num_cached_tokens = 0;               // of the prompt, found in the prefix cache
  std::chrono::steady_clock::time_point time;  // when the engine learnt of it
  std::string error;                           // for FinishReason::error
  bool constraint_failed = false;              // the error is the request's own, not the engine's
  std::optional<TokenScores> scores;           // of `token`, if the request has `logprobs`
  // With `prompt_logprobs`, on each choice's first event unless that is a cancellation or a failure. Entry i is for
  // prompt token i + 1: the first token has none.
  std::shared_ptr<const std::vector<TokenScores>> prompt_scores;
  double cumulative_logprob = 0;    // with `logprobs`: of the choice's tokens so far, this one included
  std::optional<float> beam_score;  // on each event of a hypothesis: its sum over length ^ length_penalty
  std::vector<float> logits;        // with `generation_logits`: [ids of the model], from which `token` was chosen
  // With `context_logits`, where `prompt_scores` would be: [prompt tokens][ids of the model].
  std::shared_ptr<const std::vector<float>> context_logits;
};

// Thread-safe and unbounded, so a slow consumer never holds up the engine.
class EventQueue {
 public:
  EventQueue() = default;
  // For a consumer that does not block. `on_ready` is called when events come to an empty queue, so not again until
  // they are taken. It runs on the step thread with no lock held, and must be quick and not throw.
  explicit EventQueue(std::function<void()> on_ready) : on_ready_(std::move(on_ready)) {}

  // Takes all the events that there are, which may be none.
  std::vector<Event> poll();
  // Blocks until there are events or `wake` is called, and takes all that there are.
  std::vector<Event> wait();
  // Makes the current wait, or else the next one, return even with no events.
  void wake();

  // The engine's side, and no part of the API. Moves the events in, and leaves `events` empty.
  void push(std::vector<Event>& events);

 private:
  bool ready() const { return woken_ || !events_.empty(); }
  std::vector<Event> take();

  std::function<void()> on_ready_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> events_;
  bool woken_ = false;
};

}  // namespace tessera
