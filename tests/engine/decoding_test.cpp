// Choices, biases, penalties, constraints and log-probabilities, on the CPU, on a fake GPU and on a real one.
#include <algorithm>
#include <cmath>
#include <future>
#include <set>

#include "engine/harness.h"

namespace tessera {
namespace {

// Each option alone, then all at once, beside a plain request.
Requests mixed_requests() {
  Requests requests{sampled(20, 1, 60), sampled(70, 2, 40), greedy(9, 3, 70),   sampled(64, 4, 50),
                    sampled(33, 5, 30), greedy(150, 6, 0),  sampled(90, 6, 40), sampled(1, 7, 5)};
  requests[1].num_choices = 3;
  requests[2].frequency_penalty = requests[6].frequency_penalty = 0.3f;
  requests[2].presence_penalty = requests[6].presence_penalty = -0.5f;
  requests[3].constraint = requests[6].constraint = std::make_shared<Chain>(45);
  requests[4].logprobs = requests[6].logprobs = 3;
  requests[5].prompt_logprobs = requests[6].prompt_logprobs = requests[7].prompt_logprobs = 2;
  requests[6].logit_bias = requests[7].logit_bias = {{3, 2.5f}, {499, 3}};
  requests[6].num_choices = 2;
  return requests;
}

class Decoding : public OnAnyDevice {};

TEST_P(Decoding, ChoicesComputeThePromptOnceAndDrawIndependently) {
  options.prefix_cache = false;
  GenerationRequest request = sampled(200, 1, 10);
  const Tokens only_choice = generate(start(), {request})[0].tokens;
  request.num_choices = 4;
  const auto tokens = tokens_of(generate(start(), {request}));
  EXPECT_EQ(tokens[0][0], only_choice[0]);
  EXPECT_EQ(std::set(tokens.begin(), tokens.end()).size(), 4);
  EXPECT_EQ(engine().statistics().num_computed_tokens, 199 + 4 * 10);
  EXPECT_EQ(engine().statistics().num_prompt_tokens, 200);
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Decoding, MoreChoicesThanRowsAllFinishEvenIfTheFirstTokenIsTheLast) {
  GenerationRequest request = sampled(70, 1, 1);
  request.num_choices = max_choices;
  const auto answers = generate(start(), {request});
  ASSERT_EQ(answers.size(), max_choices);
  for (int32_t choice = 0; choice < max_choices; ++choice) {
    EXPECT_EQ(answers[choice].last.choice, choice);
    EXPECT_EQ(answers[choice].tokens.size(), 1);
  }
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Decoding, CancellingAChoiceLeavesTheOthersWhetherOrNotTheyHaveForked) {
  options.max_step_tokens = 32;
  options.on_step = [this, num_steps = 0](const StepRecord&) mutable {
    if (++num_steps == 1) {
      for (const int32_t choice : {0, 2, -1, 5, max_choices}) engine().cancel(1, choice);
      engine().cancel(3);
    }
    if (num_steps == 20) engine().cancel(1, 3);
  };
  Requests requests{sampled(150, 1, 40), sampled(5, 2, 3), sampled(150, 3, 40)};
  requests[0].num_choices = 4;
  requests[2].num_choices = 2;
  const auto answers = generate(start(), requests);
  for (const int i : {0, 2, 3, 5, 6}) {
    EXPECT_EQ(answers[i].last.finish, FinishReason::cancelled);
    EXPECT_EQ(answers[i].tokens.empty(), i != 3);
  }
  EXPECT_EQ(answers[1].tokens.size(), 40);
  EXPECT_EQ(answers[4].tokens.size(), 3);
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Decoding, BiasForcesAndForbidsTokensButLeavesTheirScoresRaw) {
  GenerationRequest request = greedy(9, 1, 1);
  request.logprobs = 2;
  const TokenScores raw = generate(start(), {request})[0].scores.at(0);
  for (const TokenBias bias : {TokenBias{raw.top[0].token, -100}, TokenBias{raw.top[1].token, 100}}) {
    request.logit_bias = {bias};
    const Answer answer = generate(engine(), {request})[0];
    EXPECT_EQ(answer.tokens, Tokens{raw.top[1].token});
    EXPECT_EQ(answer.scores.at(0).logprob, raw.top[1].logprob);
    EXPECT_EQ(answer.scores.at(0).top[0].logprob, raw.top[0].logprob);
  }
}

// With only 20 ids, the alternatives give every raw logit, so OpenAI's formula can be followed by hand.
TEST_P(Decoding, PenaltiesCountEveryOutputTokenAndNoPromptToken) {
  options.num_token_ids = max_top_logprobs;
  options.kv_tokens = 256;
  Requests requests(3, {.prompt = {1, 2, 3, 3, 4, 5},
                        .max_tokens = 150,
                        .temperature = 0,
                        .logit_bias = {{7, 0.5f}, {7, 0.25f}},
                        .logprobs = max_top_logprobs});
  requests[0].presence_penalty = 2;
  requests[1].frequency_penalty = 0.25f;
  requests[2].presence_penalty = -0.5f;
  requests[2].frequency_penalty = 1;
  const auto answers = generate(start(), requests);
  EXPECT_GT(engine().statistics().num_preemptions, 0);
  for (size_t i = 0; i < requests.size(); ++i) {
    std::vector<int> counts(max_top_logprobs);
    const auto edited = [&](const ScoredToken& each) {
      const int count = counts.at(each.token);
      return double{each.logprob} + (each.token == 7 ? 0.75 : 0) - (count > 0 ? requests[i].presence_penalty : 0) -
             count * double{requests[i].frequency_penalty};
    };
    ASSERT_EQ(answers[i].scores.size(), 150);
    for (size_t step = 0; step < 150; ++step) {
      const TokenScores& scores = answers[i].scores[step];
      const int32_t token = answers[i].tokens[step];
      ASSERT_NEAR(edited({token, scores.logprob}), edited(std::ranges::max(scores.top, {}, edited)), 1e-5)
          << "request " << i << ", step " << step;
      ++counts[token];
    }
  }
}

TEST_P(Decoding, ConstraintBindsEveryChoiceAtAnyTemperatureAndEndsItWithStop) {
  Requests requests(3, sampled(9, 1, 30));
  requests[0].temperature = 0;
  requests[0].max_tokens = 20;
  requests[1].temperature = 3e38f;
  requests[2].num_choices = 3;
  requests[2].logit_bias = {{0, 100}};
  requests[2].top_k = 200;
  for (GenerationRequest& request : requests) request.constraint = std::make_shared<Chain>(20);
  for (const Answer& answer : generate(start(), requests)) {
    EXPECT_EQ(answer.tokens.size(), 20);
    EXPECT_TRUE(Chain::holds(answer.tokens));
    EXPECT_EQ(answer.last.finish, FinishReason::stop);
  }
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Decoding, ConstraintThatCannotGoOnFailsOnlyItsRequest) {
  Requests requests(3, sampled(9, 1, 30));
  requests[0].constraint = std::make_shared<Chain>(4, Chain::Ending::allows_nothing);
  requests[1].constraint = std::make_shared<Chain>(4, Chain::Ending::throws);
  const auto answers = generate(start(), requests);
  for (const int i : {0, 1}) {
    EXPECT_EQ(answers[i].tokens.size(), 4);
    EXPECT_EQ(answers[i].last.finish, FinishReason::error);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, i == 0 ? "can continue" : "the chain broke", answers[i].last.error);
  }
  EXPECT_EQ(answers[2].tokens.size(), 30);
  EXPECT_TRUE(every_page_returns(engine()));
  requests[0].constraint = std::make_shared<Chain>(0);
  EXPECT_THROW(engine().validate(requests[0]), Error);
}

// Its third mask waits for the test.
class StalledChain : public Chain {
 public:
  explicit StalledChain(std::shared_future<void> gate) : Chain(9), gate_(std::move(gate)) {}

  std::unique_ptr<TokenConstraint> clone() const override { return std::make_unique<StalledChain>(*this); }
  void fill_mask(std::span<uint32_t> mask) override {
    if (++num_masks_ == 3) gate_.wait();
    Chain::fill_mask(mask);
  }

 private:
  std::shared_future<void> gate_;
  int num_masks_ = 0;
};

TEST_P(Decoding, SlowMaskHoldsUpOnlyItsOwnRequestWhichCanStillBeCancelled) {
  options.mask_patience = std::chrono::milliseconds(1);
  std::promise<void> gate;
  GenerationRequest slow = sampled(9, 1, 30);
  slow.constraint = std::make_shared<StalledChain>(gate.get_future().share());
  slow.num_choices = 3;
  const auto queue = std::make_shared<EventQueue>();
  const auto cancelled_queue = std::make_shared<EventQueue>();
  start().submit(slow, queue);
  const RequestId doomed = engine().submit(slow, cancelled_queue);

  Requests others{greedy(5, 2, 60), sampled(5, 3, 60)};
  others[1].constraint = std::make_shared<Chain>(60);
  for (const Answer& answer : generate(engine(), others)) EXPECT_EQ(answer.tokens.size(), 60);
  engine().cancel(doomed);
  EXPECT_EQ(gather(*cancelled_queue, 3)[0].last.finish, FinishReason::cancelled);

  gate.set_value();
  for (const Answer& answer : gather(*queue, 3)) {
    EXPECT_EQ(answer.tokens.size(), 9);
    EXPECT_TRUE(Chain::holds(answer.tokens));
  }
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Decoding, StopSequenceEndsTheOutputAloneAndNotBeforeMinTokens) {
  GenerationRequest request = greedy(3, 1, 20);
  request.prompt.back() = 7;
  request.logit_bias = {{7, 100}};
  request.stop_sequences = {{7, 8}, {7, 7, 7}};
  for (const int32_t min_tokens : {0, 5}) {
    request.min_tokens = min_tokens;
    const Answer answer = generate(start(), {request})[0];
    EXPECT_EQ(answer.tokens, Tokens(std::max(3, min_tokens), 7));
    EXPECT_EQ(answer.last.finish, FinishReason::stop);
  }
}

TEST_P(Decoding, RawLogitsAreThoseThatTheScoresComeFromWhateverTheEdits) {
  options.max_step_tokens = 16;
  GenerationRequest request = sampled(40, 1, 6);
  request.logprobs = request.prompt_logprobs = 0;
  request.context_logits = request.generation_logits = true;
  request.logit_bias = {{7, 5}};
  request.num_choices = 2;
  for (const Answer& answer : generate(start(), {request})) {
    ASSERT_EQ(answer.logits.size(), (40 + 6) * TinyModel::vocab_size);
    const auto logprob = [&](int row, int32_t token) {
      const auto logits = std::span(answer.logits).subspan(row * TinyModel::vocab_size, TinyModel::vocab_size);
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      return logits[token] - std::log(total);
    };
    for (int i = 0; i < 39; ++i)
      EXPECT_NEAR(answer.prompt_scores.at(i).logprob, logprob(i, request.prompt[i + 1]), 1e-5);
    double sum = 0;
    for (int i = 0; i < 6; ++i) sum += logprob(40 + i, answer.tokens[i]);
    EXPECT_NEAR(answer.last.cumulative_logprob, sum, 1e-4);
    if (answer.last.choice == 0) {
      EXPECT_EQ(logprob(39, 0), logprob(40, 0));
    }
  }
}

TEST_P(Decoding, PromptIsScoredInFullTheSecondTimeTooAndMayFillTheContext) {
  options.max_context = 600;
  start();
  for (const int32_t size : {1, 65, 600}) {
    GenerationRequest request = greedy(size, 1, 0);
    request.prompt_logprobs = 1;
    const Answer first = generate(engine(), {request})[0];
    EXPECT_EQ(first.prompt_scores.size(), size - 1);
    EXPECT_TRUE(first.tokens.empty());
    EXPECT_EQ(first.last.finish, FinishReason::length);
    EXPECT_EQ(numbers_of(generate(engine(), {request})[0]), numbers_of(first));
  }
  EXPECT_EQ(engine().statistics().num_generated_tokens, 0);
  EXPECT_EQ(generate(engine(), {greedy(65, 1, 1)})[0].last.num_cached_tokens, 64);
}

TEST_P(Decoding, ScoresOfAnAnswerAreThoseOfTheSameTokensInAPrompt) {
  GenerationRequest request = sampled(9, 1, 40);
  request.logprobs = 0;
  const Answer answer = generate(start(), {request})[0];
  request.prompt.insert(request.prompt.end(), answer.tokens.begin(), answer.tokens.end());
  request.prompt_logprobs = 0;
  const Answer echo = generate(engine(), {request})[0];
  // A GPU's decoding and prefill round their bf16 activations differently.
  const double tolerance = GetParam() == "cuda" ? 0.03 : 0;
  for (size_t i = 0; i < 40; ++i)
    EXPECT_NEAR(echo.prompt_scores.at(8 + i).logprob, answer.scores.at(i).logprob, tolerance);
}

TEST_P(Decoding, SameBatchGivesTheSameAnswersWithAndWithoutGraphs) {
  const auto first = numbers_of(generate(start(), mixed_requests()));
  options.cuda_graphs = false;
  EXPECT_EQ(numbers_of(generate(start(), mixed_requests())), first);
}

TEST_P(Decoding, ProgressIsTimedOnlyWhileWorkIsOpen) {
  std::promise<void> may_go_on;
  std::vector<StepRecord> steps;
  std::vector<EngineStatistics> seen;
  options.on_step = [&, ready = may_go_on.get_future().share()](const StepRecord& step) {
    ready.wait();
    steps.push_back(step);
    seen.push_back(engine().statistics());
  };
  EXPECT_FALSE(start().statistics().last_progress);
  const auto queue = std::make_shared<EventQueue>();
  const auto before = std::chrono::steady_clock::now();
  engine().submit({.prompt = {1}, .max_tokens = 3, .num_choices = 2}, queue);
  const EngineStatistics stalled = engine().statistics();
  may_go_on.set_value();
  gather(*queue, 2);
  EXPECT_GE(stalled.last_progress, before);
  EXPECT_EQ(stalled.num_waiting + stalled.num_running, 2);
  EXPECT_EQ(seen.at(2).last_progress, steps[1].finished_at);
  EXPECT_FALSE(engine().statistics().last_progress);
}

// These need sums whose order does not depend on the batch.
class InvariantDecoding : public OnAnyDevice {
 protected:
  // Each request on a plain CPU engine of its own.
  static const std::vector<std::vector<float>>& alone() {
    static const std::vector<std::vector<float>> numbers = [] {
      std::vector<std::vector<float>> each;
      for (const GenerationRequest& request : mixed_requests()) {
        Engine engine(TinyModel().folder(), tiny_options());
        for (const Answer& answer : generate(engine, {request})) each.push_back(numbers_of(answer));
      }
      return each;
    }();
    return numbers;
  }

  void expect_as_alone() {
    EXPECT_EQ(numbers_of(generate(engine(), mixed_requests())), alone());
    EXPECT_TRUE(every_page_returns(engine()));
  }
};

TEST_P(InvariantDecoding, BatchedHoweverFarTheHostRunsAhead) {
  for (const int32_t count : {1, 2, 4}) {
    options.plans_outstanding = count;
    start();
    expect_as_alone();
  }
}

TEST_P(InvariantDecoding, Chunked) {
  for (const int32_t count : {1, 13}) {
    options.max_step_tokens = count;
    start();
    expect_as_alone();
  }
}

TEST_P(InvariantDecoding, Preempted) {
  options.kv_tokens = 208;
  options.page_size = 16;
  options.max_step_tokens = 16;
  for (const bool prefix_cache : {false, true}) {
    options.prefix_cache = prefix_cache;
    start();
    expect_as_alone();
    EXPECT_GT(engine().statistics().num_preemptions, 0);
  }
}

TEST_P(InvariantDecoding, OnAPrefixHit) {
  options.page_size = 16;
  generate(start(), mixed_requests());
  expect_as_alone();
  EXPECT_GT(engine().statistics().num_cached_tokens, 100);
}

// Notes the order of forward passes and masks.
class WatchedGpu : public FakeGpu {
 public:
  void run_graph(const GraphKey& key, const std::function<void()>& enqueue) override {
    calls += "forward ";
    FakeGpu::run_graph(key, enqueue);
  }
  void edit_logits(const EditLogits& op) override {
    calls += "mask ";
    FakeGpu::edit_logits(op);
  }

  std::string calls;
};

TEST(ConstrainedStep, ForwardPassIsEnqueuedBeforeTheTokenThatItsMaskNeedsIsRead) {
  auto gpu = std::make_unique<WatchedGpu>();
  std::string& calls = gpu->calls;
  EngineOptions options = tiny_options();
  options.on_step = [&](const StepRecord&) { calls += "read "; };
  Engine engine(TinyModel().folder(), options, std::move(gpu));
  generate(engine, {{.prompt = {1}, .max_tokens = 3, .constraint = std::make_shared<Chain>(9)}});
  EXPECT_EQ(calls, "forward mask forward read mask forward read mask read ");
}

INSTANTIATE_TEST_SUITE_P(Engine, Decoding, testing::Values("cpu", "fake_gpu", "cuda"), device_name);
INSTANTIATE_TEST_SUITE_P(Engine, InvariantDecoding, testing::Values("cpu", "fake_gpu"), device_name);

}  // namespace
}  // namespace tessera
