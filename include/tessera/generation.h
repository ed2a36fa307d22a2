// One request in flight, to be streamed, awaited or cancelled.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tessera/events.h"

namespace tessera {

namespace detail {
struct GenerationState;
}

// The events of one choice, joined.
struct GeneratedChoice {
  std::vector<int32_t> tokens;  // with the stop token
  FinishReason finish = FinishReason::none;
  std::vector<TokenScores> scores;  // with `logprobs`: one for each token
  double cumulative_logprob = 0;    // likewise
  std::optional<float> beam_score;
  std::vector<float> logits;  // with `generation_logits`: [tokens][ids of the model]
};

struct GenerationResult {
  std::vector<GeneratedChoice> choices;
  // As in Event.
  int32_t num_cached_tokens = 0;
  std::shared_ptr<const std::vector<TokenScores>> prompt_scores;
  std::shared_ptr<const std::vector<float>> context_logits;
};

// It runs whether or not anybody reads it, and may outlive its engine. Any thread may call its methods.
class Generation {
 public:
  class Iterator {
   public:
    using value_type = Event;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(Generation& generation) : generation_(&generation), event_(generation.next()) {}

    const Event& operator*() const { return *event_; }
    Iterator& operator++() {
      event_ = generation_->next();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !event_; }

   private:
    Generation* generation_;
    std::optional<Event> event_;
  };

  Generation(Generation&& other) noexcept = default;
  Generation& operator=(Generation&& other) noexcept;
  // Cancels the request. Its callback has returned, unless this runs in it, and is not called again.
  ~Generation();

  RequestId id() const;

  // Waits for an event that no earlier call gave; nothing after the last. Throws an Error if the request failed.
  std::optional<Event> next();
  // The same as a range.
  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

  // Waits for the whole answer, whatever has been read, and for the last callback. A cancelled one has the tokens that
  // it got. Throws an Error if the request failed.
  GenerationResult wait() const;
  // Whether `wait` would now return at once.
  bool wait_for(std::chrono::milliseconds timeout) const;

  void cancel();

 private:
  friend class Engine;
  explicit Generation(std::shared_ptr<detail::GenerationState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::GenerationState> state_;
};

}  // namespace tessera
