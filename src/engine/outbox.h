// Words what happened to each choice as its caller's events, and keeps them until they are delivered.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/arrival.h"

namespace tessera {

class Outbox {
 public:
  void open(const Arrival& arrival);
  bool is_open(SequenceId id) const { return choices_.contains(id); }
  std::vector<SequenceId> open_choices() const;

  // Call it in the order of the choice's events.
  Event describe(SequenceEvent& happened, std::chrono::steady_clock::time_point time);
  // An event with a finish reason closes its choice.
  void add(Event event);

  bool empty() const { return events_.empty(); }
  void deliver();

 private:
  struct Request {
    Reporting reporting;
    // Made once for all choices.
    std::shared_ptr<const std::vector<TokenScores>> prompt_scores;
    std::shared_ptr<const std::vector<float>> context_logits;
  };

  struct Choice {
    std::shared_ptr<Request> request;
    double cumulative_logprob = 0;
  };

  static void describe_prompt(const SequenceEvent& happened, Request& request);

  std::unordered_map<SequenceId, Choice> choices_;
  std::vector<std::pair<std::shared_ptr<EventQueue>, Event>> events_;
};

}  // namespace tessera
