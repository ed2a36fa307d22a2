// Makes engines over a tiny random model, and gathers their answers.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <thread>

#include "engine/engine.h"
#include "runner/fake_gpu.h"
#include "runner/tiny_model.h"

namespace tessera {

using Tokens = std::vector<int32_t>;
using Requests = std::vector<GenerationRequest>;

struct Answer {
  Tokens tokens;
  Event last;
};

inline EngineOptions tiny_options() {
  return {.device = "cpu", .max_batch = 16, .kv_tokens = 2048, .page_size = 64, .threads = 1, .random_weights = true};
}

inline GenerationRequest greedy(int32_t prompt_size, uint64_t prompt_seed, int32_t max_tokens) {
  return {.prompt = TinyModel::prompt(prompt_size, prompt_seed), .max_tokens = max_tokens, .temperature = 0};
}

// Waits for the requests, which are all that the queue serves, to finish.
inline std::vector<Answer> gather(EventQueue& queue, const std::vector<RequestId>& ids) {
  std::map<RequestId, Answer> answers;
  for (size_t num_open = ids.size(); num_open > 0;) {
    for (const Event& event : queue.wait()) {
      Answer& answer = answers[event.request];
      EXPECT_EQ(answer.last.finish, FinishReason::none) << "an event after the last";
      if (event.token) answer.tokens.push_back(*event.token);
      answer.last = event;
      if (event.finish != FinishReason::none) --num_open;
    }
  }
  std::vector<Answer> in_order;
  in_order.reserve(ids.size());
  for (const RequestId id : ids) in_order.push_back(answers.at(id));
  return in_order;
}

inline std::vector<Answer> generate(Engine& engine, const Requests& requests) {
  const auto queue = std::make_shared<EventQueue>();
  return gather(*queue, engine.submit(requests, queue));
}

inline std::vector<Tokens> tokens_of(const std::vector<Answer>& answers) {
  std::vector<Tokens> tokens;
  tokens.reserve(answers.size());
  for (const Answer& answer : answers) tokens.push_back(answer.tokens);
  return tokens;
}

// A step launched ahead may still hold pages after the last event.
inline bool every_page_returns(const Engine& engine) {
  for (int i = 0; i < 20000 && engine.statistics().num_used_pages > 0; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const EngineStatistics statistics = engine.statistics();
  return statistics.num_used_pages == 0 && statistics.num_running == 0 && statistics.num_waiting == 0;
}

}  // namespace tessera
