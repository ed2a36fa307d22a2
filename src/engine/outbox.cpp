// The caller sees its own prompt: whatever concerns the virtual tokens in front of it is cut off here.
#include "engine/outbox.h"

#include <algorithm>

namespace tessera {

void Outbox::open(const Arrival& arrival) {
  const auto request = std::make_shared<Request>(Request{arrival.reporting});
  for (int32_t choice = 0; choice < arrival.num_choices; ++choice)
    choices_[sequence_of(arrival.id, choice)] = {request};
}

std::vector<SequenceId> Outbox::open_choices() const {
  std::vector<SequenceId> ids;
  ids.reserve(choices_.size());
  for (const auto& each : choices_) ids.push_back(each.first);
  return ids;
}

Event Outbox::describe(SequenceEvent& happened, std::chrono::steady_clock::time_point time) {
  Choice& choice = choices_.at(happened.id);
  Request& request = *choice.request;
  Event event{.request = request_of(happened.id),
              .choice = index_of(happened.id),
              .finish = happened.finish,
              .num_cached_tokens = std::max(0, happened.num_cached_tokens - request.reporting.num_prepended),
              .time = time,
              .scores = happened.scores};
  if (happened.finish == FinishReason::error) {
    event.error =
        "the model's logits are not finite. With fp16 that is usually an overflow: use --dtype bf16. Otherwise check "
        "the weights.";
    return event;
  }
  if (happened.prompt) {
    describe_prompt(happened, request);
    event.prompt_scores = request.prompt_scores;
    event.context_logits = request.context_logits;
  }
  if (happened.token == no_token) return event;
  event.token = happened.token;
  if (event.scores) event.cumulative_logprob = choice.cumulative_logprob += event.scores->logprob;
  if (request.reporting.generation_logits) event.logits = std::move(happened.logits);
  return event;
}

void Outbox::describe_prompt(const SequenceEvent& happened, Request& request) {
  const auto& [scores, logits] = *happened.prompt;
  const int32_t num_cut = request.reporting.num_prepended;
  if (request.reporting.prompt_scores && !request.prompt_scores) {
    request.prompt_scores = std::make_shared<std::vector<TokenScores>>(scores.begin() + num_cut, scores.end());
  }
  if (request.reporting.context_logits && !request.context_logits) {
    std::vector<float> rows(logits.begin() + num_cut * std::ssize(happened.logits), logits.end());
    rows.insert(rows.end(), happened.logits.begin(), happened.logits.end());
    request.context_logits = std::make_shared<std::vector<float>>(std::move(rows));
  }
}

void Outbox::add(Event event) {
  const auto choice = choices_.find(sequence_of(event.request, event.choice));
  const bool is_last = event.finish != FinishReason::none;
  events_.emplace_back(choice->second.request->reporting.events, std::move(event));
  if (is_last) choices_.erase(choice);
}

// Neighbours that share a queue are pushed together.
void Outbox::deliver() {
  std::vector<Event> neighbours;
  for (size_t i = 0; i < events_.size(); ++i) {
    auto& [queue, event] = events_[i];
    neighbours.push_back(std::move(event));
    if (i + 1 == events_.size() || events_[i + 1].first != queue) queue->push(neighbours);
  }
  events_.clear();
}

}  // namespace tessera
