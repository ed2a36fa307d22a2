// What the engine generates, on the CPU, on a fake GPU and on a real one.
#include <algorithm>
#include <set>

#include "engine/harness.h"

namespace tessera {
namespace {

// Greedy and sampled, with prompts on both sides of a page's end and a shared prefix.
Requests mixed_requests() {
  Requests requests{greedy(1, 1, 30),   greedy(63, 2, 70), greedy(64, 3, 70),
                    greedy(150, 4, 50), greedy(65, 4, 70), greedy(7, 5, 1)};
  requests[1].temperature = requests[3].temperature = requests[4].temperature = 0.3f;
  requests[1].top_k = 40;
  requests[3].top_p = 0.8f;
  for (size_t i = 0; i < requests.size(); ++i) requests[i].seed = i;
  return requests;
}

TEST_P(OnAnyDevice, SameBatchGivesTheSameTokensWithAndWithoutGraphs) {
  const auto first = tokens_of(generate(start(), mixed_requests()));
  EXPECT_EQ(first[1].size(), 70);
  EXPECT_EQ(tokens_of(generate(start(), mixed_requests())), first);
  options.cuda_graphs = false;
  EXPECT_EQ(tokens_of(generate(start(), mixed_requests())), first);
}

TEST_P(OnAnyDevice, RunningAheadLeavesTheTokensAlone) {
  options.plans_outstanding = 1;
  const auto in_step = tokens_of(generate(start(), mixed_requests()));
  for (const int32_t count : {2, 4}) {
    options.plans_outstanding = count;
    EXPECT_EQ(tokens_of(generate(start(), mixed_requests())), in_step);
  }
}

TEST_P(OnAnyDevice, PreemptedRequestsFinishAndEveryPageReturns) {
  options.kv_tokens = 256;
  const Requests requests{greedy(60, 1, 150), greedy(60, 2, 150), greedy(10, 3, 100)};
  const auto answers = generate(start(), requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_EQ(answers[i].tokens.size(), requests[i].max_tokens);
    EXPECT_EQ(answers[i].last.finish, FinishReason::length);
  }
  EXPECT_GT(engine().statistics().num_preemptions, 0);
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(OnAnyDevice, CancellationEndsARequestAtOnceWhetherDecodingPrefillingOrQueued) {
  options.max_batch = 3;
  options.max_step_tokens = 32;
  options.on_step = [this, num_steps = 0](const StepRecord&) mutable {
    if (++num_steps != 3) return;
    for (const RequestId id : {2, 3, 4}) engine().cancel(id);
  };
  const auto answers = generate(start(), {greedy(5, 1, 20), greedy(5, 2, 900), greedy(600, 3, 9), greedy(5, 4, 9)});
  EXPECT_EQ(answers[0].tokens.size(), 20);
  EXPECT_EQ(answers[1].tokens.size(), 3);
  EXPECT_TRUE(answers[2].tokens.empty() && answers[3].tokens.empty());
  for (const int i : {1, 2, 3}) EXPECT_EQ(answers[i].last.finish, FinishReason::cancelled);
  EXPECT_LT(engine().statistics().num_computed_tokens, 5 * 32);
  engine().cancel(1);
  engine().cancel(99);
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(OnAnyDevice, AnyStopTokenEndsTheAnswerAndIsItsLastToken) {
  GenerationRequest request = greedy(9, 1, 20);
  request.temperature = 1;
  request.seed = 3;
  Tokens expected = generate(start(), {request})[0].tokens;
  request.stop_tokens = {expected[15], expected[6]};
  expected.erase(std::ranges::find_first_of(expected, request.stop_tokens) + 1, expected.end());
  request.max_tokens = expected.size();
  for (int i = 0; i < 2; ++i, request.max_tokens.reset()) {
    const Answer answer = generate(engine(), {request})[0];
    EXPECT_EQ(answer.tokens, expected);
    EXPECT_EQ(answer.last.finish, FinishReason::stop);
  }
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(OnAnyDevice, AnswerRunsToTheEndOfTheContext) {
  options.max_context = 70;
  const auto answers = generate(start(), {{.prompt = TinyModel::prompt(60, 1)}, greedy(69, 2, 1 << 30)});
  EXPECT_EQ(answers[0].tokens.size(), 10);
  EXPECT_EQ(answers[1].tokens.size(), 1);
  EXPECT_EQ(answers[0].last.finish, FinishReason::length);
}

TEST_P(OnAnyDevice, RequestsSampleIndependentlyUnlessTheyShareASeed) {
  Requests requests(8, {.prompt = {1, 2, 3}, .max_tokens = 12});
  for (const uint64_t seed : {0, 1, 2, 3, 4}) requests[seed].seed = seed;
  requests[5].seed = 0;
  const auto tokens = tokens_of(generate(start(), requests));
  EXPECT_EQ(tokens[5], tokens[0]);
  EXPECT_EQ(std::set(tokens.begin(), tokens.end()).size(), 7);
  const auto again = tokens_of(generate(start(), requests));
  EXPECT_EQ(again[1], tokens[1]);
  EXPECT_NE(again[7], tokens[7]);
}

TEST_P(OnAnyDevice, IdsThatTheTokenizerLacksAreNeverSampled) {
  options.num_token_ids = 13;
  const Tokens tokens =
      generate(start(), {{.prompt = {1}, .max_tokens = 200, .temperature = 1000, .seed = 1}})[0].tokens;
  EXPECT_EQ(std::ranges::max(tokens), 12);
}

TEST_P(OnAnyDevice, DegenerateSamplingOptionsAreGreedy) {
  Requests requests(4, greedy(9, 1, 10));
  requests[1].temperature = 1e-42f;
  requests[2].temperature = requests[3].temperature = 1;
  requests[2].top_p = 0;
  requests[3].top_k = 1;
  const auto tokens = tokens_of(generate(start(), requests));
  EXPECT_EQ(tokens, std::vector(4, tokens[0]));
}

TEST_P(OnAnyDevice, RequestsSubmittedTogetherShareTheirStepsAndEachIsRecorded) {
  std::vector<StepRecord> steps;
  options.on_step = [&](const StepRecord& step) { steps.push_back(step); };
  const auto answers = generate(start(), {greedy(10, 1, 4), greedy(1, 2, 4), greedy(12, 3, 3)});
  ASSERT_EQ(steps.size(), 4);
  EXPECT_EQ(steps[0].num_tokens, 23);
  EXPECT_EQ(steps[0].num_sequences, 3);
  EXPECT_EQ((Tokens{steps[0].num_decodes, steps[1].num_decodes, steps[2].num_decodes, steps[3].num_decodes}),
            (Tokens{0, 3, 3, 2}));
  EXPECT_EQ(answers[2].last.time, steps[2].finished_at);
  EXPECT_LE(steps[2].duration, steps[2].finished_at - steps[1].finished_at);
  EXPECT_EQ(engine().statistics().num_generated_tokens, 11);
}

TEST_P(OnAnyDevice, ShutdownCancelsWhatIsOpen) {
  options.max_batch = 2;
  const auto queue = std::make_shared<EventQueue>();
  const auto ids = start().submit(Requests(200, greedy(5, 1, 1000)), queue);
  while (engine().statistics().num_steps == 0) std::this_thread::yield();
  stop();
  EXPECT_EQ(gather(*queue, ids.size()).back().last.finish, FinishReason::cancelled);
}

// These need sums whose order does not depend on the batch.
class BatchInvariant : public OnAnyDevice {
 protected:
  // Each request on a plain CPU engine of its own.
  static const std::vector<Tokens>& alone() {
    static const std::vector<Tokens> tokens = [] {
      std::vector<Tokens> each;
      for (const GenerationRequest& request : mixed_requests()) {
        Engine engine(TinyModel().folder(), tiny_options());
        each.push_back(generate(engine, {request})[0].tokens);
      }
      return each;
    }();
    return tokens;
  }
};

// Without this, the tests below could pass on a wrong cache.
TEST_P(BatchInvariant, TokensDependOnTheEarliestPage) {
  GenerationRequest request = mixed_requests()[3];
  std::fill_n(request.prompt.begin(), 4, 0);
  EXPECT_NE(generate(start(), {request})[0].tokens, alone()[3]);
}

TEST_P(BatchInvariant, Batched) { EXPECT_EQ(tokens_of(generate(start(), mixed_requests())), alone()); }

TEST_P(BatchInvariant, Chunked) {
  for (const int32_t count : {1, 13}) {
    options.max_step_tokens = count;
    EXPECT_EQ(tokens_of(generate(start(), mixed_requests())), alone());
  }
}

TEST_P(BatchInvariant, Preempted) {
  options.kv_tokens = 240;
  options.page_size = 16;
  for (const bool prefix_cache : {false, true}) {
    options.prefix_cache = prefix_cache;
    EXPECT_EQ(tokens_of(generate(start(), mixed_requests())), alone());
    EXPECT_GT(engine().statistics().num_preemptions, 0);
    EXPECT_TRUE(every_page_returns(engine()));
  }
}

TEST_P(BatchInvariant, OnAPrefixHit) {
  generate(start(), mixed_requests());
  Requests requests = mixed_requests();
  requests[4].cache_salt = "someone else";
  const auto answers = generate(engine(), requests);
  EXPECT_EQ(tokens_of(answers), alone());
  EXPECT_EQ(answers[2].last.num_cached_tokens, 0);
  EXPECT_EQ(answers[3].last.num_cached_tokens, 128);
  EXPECT_EQ(answers[4].last.num_cached_tokens, 0);
}

TEST_P(BatchInvariant, OnThreeThreadsAndFromManyClients) {
  options.threads = 3;
  start();
  const Requests requests = mixed_requests();
  std::vector<Tokens> tokens(requests.size());
  std::vector<std::jthread> clients;
  clients.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    clients.emplace_back([&, i] { tokens[i] = generate(engine(), {requests[i]})[0].tokens; });
  }
  clients.clear();
  EXPECT_EQ(tokens, alone());
}

INSTANTIATE_TEST_SUITE_P(Engine, OnAnyDevice, testing::Values("cpu", "fake_gpu", "cuda"), device_name);
INSTANTIATE_TEST_SUITE_P(Engine, BatchInvariant, testing::Values("cpu", "fake_gpu"), device_name);

}  // namespace
}  // namespace tessera
