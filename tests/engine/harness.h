// Makes engines over a tiny random model, and gathers their answers.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <thread>

#include "cuda/cuda_backend.h"
#include "engine/engine.h"
#include "runner/fake_gpu.h"
#include "runner/tiny_model.h"

namespace tessera {

using Tokens = std::vector<int32_t>;
using Requests = std::vector<GenerationRequest>;

struct Answer {
  Tokens tokens;
  Event last;
  std::vector<TokenScores> scores;
  std::vector<TokenScores> prompt_scores;
};

inline EngineOptions tiny_options() {
  return {.device = "cpu", .max_batch = 16, .kv_tokens = 2048, .page_size = 64, .threads = 1, .random_weights = true};
}

inline GenerationRequest greedy(int32_t prompt_size, uint64_t prompt_seed, int32_t max_tokens) {
  return {.prompt = TinyModel::prompt(prompt_size, prompt_seed), .max_tokens = max_tokens, .temperature = 0};
}

// Waits for all the choices that the queue serves to finish. They are in order of request, then of choice.
inline std::vector<Answer> gather(EventQueue& queue, size_t num_choices) {
  std::map<std::pair<RequestId, int32_t>, Answer> answers;
  for (size_t num_open = num_choices; num_open > 0;) {
    for (const Event& event : queue.wait()) {
      Answer& answer = answers[{event.request, event.choice}];
      EXPECT_EQ(answer.last.finish, FinishReason::none) << "an event after the last";
      if (event.token) answer.tokens.push_back(*event.token);
      if (event.scores) answer.scores.push_back(*event.scores);
      if (event.prompt_scores) {
        answer.prompt_scores.insert(answer.prompt_scores.end(), event.prompt_scores->begin(),
                                    event.prompt_scores->end());
      }
      answer.last = event;
      if (event.finish != FinishReason::none) --num_open;
    }
  }
  std::vector<Answer> in_order;
  in_order.reserve(answers.size());
  for (const auto& [choice, answer] : answers) in_order.push_back(answer);
  return in_order;
}

inline std::vector<Answer> generate(Engine& engine, const Requests& requests) {
  const auto queue = std::make_shared<EventQueue>();
  engine.submit(requests, queue);
  size_t num_choices = 0;
  for (const GenerationRequest& request : requests) num_choices += request.num_choices;
  return gather(*queue, num_choices);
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

class OnAnyDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !gpu_present()) GTEST_SKIP() << "no GPU";
  }

  Engine& start() {
    engine_.reset();
    const bool is_fake = GetParam() == "fake_gpu";
    if (!is_fake) options.device = GetParam();
    return engine_.emplace(model_.folder(), options, is_fake ? std::make_unique<FakeGpu>() : nullptr);
  }

  Engine& engine() { return *engine_; }
  void stop() { engine_.reset(); }

  EngineOptions options = tiny_options();

 private:
  TinyModel model_;
  std::optional<Engine> engine_;
};

inline std::string device_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace tessera
