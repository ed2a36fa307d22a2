// Makes engines over a tiny random model, and gathers their answers.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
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
  std::vector<float> logits;  // the context's, then each token's
};

inline EngineOptions tiny_options() {
  return {.device = "cpu",
          .max_batch = 16,
          .kv_tokens = 2048,
          .page_size = 64,
          .threads = 1,
          .random_weights = true,
          .mask_patience = std::chrono::hours(1)};
}

inline GenerationRequest greedy(int32_t prompt_size, uint64_t prompt_seed, int32_t max_tokens) {
  return {.prompt = TinyModel::prompt(prompt_size, prompt_seed), .max_tokens = max_tokens, .temperature = 0};
}

// Each token must leave the remainder, by 7, that follows from the one before it. So a stale mask shows at once.
class Chain : public TokenConstraint {
 public:
  enum class Ending : uint8_t { finishes, allows_nothing, throws };

  explicit Chain(int32_t length, Ending ending = Ending::finishes) : num_left_(length), ending_(ending) {}

  static bool holds(const Tokens& tokens) {
    Chain chain(static_cast<int32_t>(tokens.size()));
    return std::ranges::all_of(tokens, [&](int32_t token) { return chain.accept(token); });
  }

  std::unique_ptr<TokenConstraint> clone() const override { return std::make_unique<Chain>(*this); }

  void fill_mask(std::span<uint32_t> mask) override {
    if (num_left_ == 0 && ending_ == Ending::throws) throw Error("the chain broke");
    std::ranges::fill(mask, 0);
    for (int32_t id = 0; id < 32 * std::ssize(mask); ++id) mask[id / 32] |= (allows(id) ? 1u : 0u) << id % 32;
  }

  bool accept(int32_t token) override {
    if (!allows(token)) return false;
    remainders_.push_back(token / 7 % 7);
    --num_left_;
    return true;
  }

  void rollback(int32_t num_tokens) override {
    remainders_.resize(remainders_.size() - num_tokens);
    num_left_ += num_tokens;
  }

  bool is_finished() const override { return num_left_ == 0 && ending_ == Ending::finishes; }

 private:
  bool allows(int32_t token) const { return num_left_ > 0 && token % 7 == remainders_.back(); }

  int32_t num_left_;
  Ending ending_;
  Tokens remainders_{3};
};

inline GenerationRequest sampled(int32_t prompt_size, uint64_t seed, int32_t max_tokens) {
  return {.prompt = TinyModel::prompt(prompt_size, seed), .max_tokens = max_tokens, .temperature = 0.5f, .seed = seed};
}

// Every number in an answer, for exact comparison.
inline std::vector<float> numbers_of(const Answer& answer) {
  std::vector<float> numbers(answer.tokens.begin(), answer.tokens.end());
  numbers.push_back(answer.last.beam_score.value_or(0));
  numbers.push_back(static_cast<float>(answer.last.finish));
  for (const auto* list : {&answer.scores, &answer.prompt_scores}) {
    for (const TokenScores& scores : *list) {
      numbers.push_back(scores.logprob);
      for (const auto& [token, logprob] : std::span(scores.top, scores.num_top)) {
        numbers.insert(numbers.end(), {static_cast<float>(token), logprob});
      }
    }
  }
  return numbers;
}

inline std::vector<std::vector<float>> numbers_of(const std::vector<Answer>& answers) {
  std::vector<std::vector<float>> numbers;
  numbers.reserve(answers.size());
  for (const Answer& answer : answers) numbers.push_back(numbers_of(answer));
  return numbers;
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
      if (event.context_logits) answer.logits = *event.context_logits;
      answer.logits.insert(answer.logits.end(), event.logits.begin(), event.logits.end());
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
    return engine_.emplace(model_->folder(), options, is_fake ? std::make_unique<FakeGpu>() : nullptr);
  }

  void use_model(const TinyConfig& config) { model_.emplace(config); }
  std::string model_folder() const { return model_->folder(); }
  Engine& engine() { return *engine_; }
  void stop() { engine_.reset(); }

  EngineOptions options = tiny_options();

 private:
  std::optional<TinyModel> model_{std::in_place};
  std::optional<Engine> engine_;
};

inline std::string device_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace tessera
