// The library's engine and LLM: their configuration, their three ways to stream, and their lifetimes under threads.
#include <atomic>
#include <future>
#include <latch>
#include <random>
#include <thread>

#include "api/tiny_engine.h"
#include "protocol/byte_tokenizer.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

GenerationRequest endless(uint64_t seed) { return greedy(5, seed, 1 << 20); }

// A dropped request ends, and a step launched ahead returns its pages, after the caller has moved on.
bool falls_idle(const Engine& engine) {
  for (int i = 0; i < 20000; ++i) {
    const EngineStatistics now = engine.statistics();
    if (now.num_used_pages == 0 && now.num_running == 0 && now.num_waiting == 0) return true;
    std::this_thread::sleep_for(1ms);
  }
  return false;
}

TEST(Library, ConfigurationIsTheModelsAndOptionsAreAsChosen) {
  const TinyModel model;
  const ModelConfig config = read_model_config(model.folder());
  EXPECT_EQ(config.family, "llama");
  EXPECT_EQ(config.stored_dtype, DType::bf16);
  EXPECT_EQ((Tokens{config.vocab_size, config.max_context, config.num_layers, config.width, config.mlp_width,
                    config.heads.num_query, config.heads.num_kv, config.heads.size, config.experts.count}),
            (Tokens{500, 1024, 2, 256, 256, 4, 2, 64, 0}));
  EXPECT_FALSE(config.two_positions);

  std::string log;
  const Engine engine(model.folder(), {.device = "cpu",
                                       .max_batch = 4,
                                       .kv_tokens = 512,
                                       .threads = 1,
                                       .random_weights = true,
                                       .logger = {LogLevel::info, [&](LogLevel, auto text) { log += text; }}});
  const EngineOptions& chosen = engine.options();
  EXPECT_EQ(engine.config().max_context, 1024);
  EXPECT_EQ(chosen.dtype, "bf16");
  EXPECT_EQ((Tokens{*chosen.max_context, *chosen.max_batch, *chosen.max_step_tokens, *chosen.page_size,
                    *chosen.max_beam_width, *chosen.draft_tokens, chosen.tp, chosen.pp}),
            (Tokens{512, 4, 256, 32, 4, 4, 1, 1}));
  EXPECT_THAT(log, HasSubstr("with a context of 512 tokens (the model allows 1024)"));
  EXPECT_GT(engine.memory().host_bytes, 2 * 500 * 256 * 2);
}

TEST(Library, EngineReadsTheEndTokensAndNeverDrawsAnIdThatTheTokenizerLacks) {
  const TinyModel model;
  write_file(model, "generation_config.json", R"({"eos_token_id": [7, 9, 600]})");
  write_file(model, "tokenizer.json", protocol::byte_tokenizer_json());
  Engine engine(model.folder(), tiny_options());
  EXPECT_EQ(engine.end_tokens(), (Tokens{7, 9}));
  const Tokens drawn = tokens_of(engine, {.prompt = {1}, .max_tokens = 40, .temperature = 100, .seed = 1});
  EXPECT_THAT(drawn, testing::Each(testing::Lt(259)));
}

TEST(Library, WhatIsNoCheckpointIsRefusedByName) {
  const ScratchFolder folder;
  folder.write("llama.engine", "ptrt");
  EXPECT_THAT(error_of([&] { Engine(folder.path() / "llama.engine"); }), HasSubstr("holds config.json"));
  EXPECT_THAT(error_of([&] { Engine(folder.path().string()); }), HasSubstr("config.json"));
}

class Generations : public OnEachDevice {};

TEST_P(Generations, CallbackIteratorAndWaitGiveTheSameTokens) {
  GenerationRequest request = greedy(9, 1, 12);
  request.logprobs = 1;
  Tokens called;
  Generation generation = start().submit(request, [&](const Event& event) { called.push_back(*event.token); });
  Tokens iterated;
  for (const Event& event : generation) iterated.push_back(*event.token);
  const GeneratedChoice choice = generation.wait().choices.at(0);
  EXPECT_EQ(choice.tokens.size(), 12);
  EXPECT_EQ(called, choice.tokens);
  EXPECT_EQ(iterated, choice.tokens);
  EXPECT_EQ(choice.finish, FinishReason::length);
  double sum = 0;
  for (const TokenScores& scores : choice.scores) sum += scores.logprob;
  EXPECT_LT(sum, 0);
  EXPECT_EQ(choice.cumulative_logprob, sum);
  EXPECT_FALSE(generation.next());
  EXPECT_TRUE(generation.wait_for(0ms));
  EXPECT_EQ(engine().statistics().num_generated_tokens, 12);

  request.num_choices = 3;
  Generation three = engine().submit(request);
  EXPECT_TRUE(three.wait_for(std::chrono::milliseconds::max()));
  EXPECT_EQ(three.wait().choices.size(), 3);
  EXPECT_EQ(three.id(), generation.id() + 1);
}

TEST_P(Generations, CancellingOrDroppingEndsTheRequestAndItsCallbacks) {
  Generation cancelled = start().submit(endless(1));
  ASSERT_TRUE(cancelled.next());
  EXPECT_FALSE(cancelled.wait_for(0ms));
  cancelled.cancel();
  const GeneratedChoice choice = cancelled.wait().choices.at(0);
  EXPECT_EQ(choice.finish, FinishReason::cancelled);
  EXPECT_FALSE(choice.tokens.empty());

  const auto calls = std::make_shared<std::atomic<int>>();
  Generation dropped = engine().submit(endless(2), [calls](const Event&) { ++*calls; });
  ASSERT_TRUE(dropped.next());
  dropped = engine().submit(greedy(5, 3, 4));
  const int num_calls = *calls;
  EXPECT_EQ(calls.use_count(), 1);
  dropped.wait();
  EXPECT_TRUE(falls_idle(engine()));
  EXPECT_EQ(*calls, num_calls);
  EXPECT_LT(engine().statistics().num_generated_tokens, tiny_context / 2);
}

TEST_P(Generations, CancellingAnIdThatWasNeverGivenHarmsNoRequest) {
  const Generation open = start().submit(endless(1));
  engine().cancel(open.id() + (RequestId{1} << 63));
  engine().cancel(open.id() + 1);
  EXPECT_EQ(tokens_of(engine(), greedy(5, 2, 3)).size(), 3);
  EXPECT_FALSE(open.wait_for(0ms));
}

TEST_P(Generations, CallbackThatThrowsOrWaitsFailsOnlyItsRequest) {
  const Generation throwing = start().submit(endless(1), [](const Event&) { throw std::range_error("mine"); });
  const Generation waiting =
      engine().submit(endless(2), [&](const Event&) { engine().submit(endless(3), [](const Event&) {}).wait(); });
  Tokens nested;
  const Generation nesting =
      engine().submit(greedy(5, 4, 1), [&](const Event&) { nested = tokens_of(engine(), greedy(5, 5, 3)); });
  EXPECT_THROW(throwing.wait(), std::range_error);
  EXPECT_THAT(error_of([&] { waiting.wait(); }), HasSubstr("a callback waited"));
  nesting.wait();
  EXPECT_EQ(nested.size(), 3);
  EXPECT_TRUE(falls_idle(engine()));
}

TEST_P(Generations, SlowCallbackHoldsUpNoStep) {
  std::latch may_return(1);
  const Generation stuck = start().submit(greedy(5, 1, 3), [&](const Event&) { may_return.wait(); });
  EXPECT_EQ(tokens_of(engine(), greedy(5, 2, 10)).size(), 10);
  EXPECT_FALSE(stuck.wait_for(0ms));
  may_return.count_down();
  EXPECT_EQ(stuck.wait().choices[0].tokens.size(), 3);
}

TEST_P(Generations, FailedRequestThrowsFromBothReaders) {
  GenerationRequest request = greedy(5, 1, 1);
  for (int32_t id = 2; id < 500; ++id) request.bad_words.push_back({id});
  request.num_choices = request.beam_width = 4;  // the bans leave two hypotheses
  Generation generation = start().submit(request);
  EXPECT_THROW(generation.wait(), Error);
  EXPECT_THROW(while (generation.next()){}, Error);
  EXPECT_NO_THROW(engine().check_health());
  EXPECT_THAT(error_of([&] { engine().submit(request, std::shared_ptr<EventQueue>()); }), HasSubstr("null"));
}

// Run it under ThreadSanitizer.
TEST_P(Generations, EightThreadsSubmitAndCancel) {
  options.max_virtual_tokens = 4;
  options.deterministic = true;
  start();
  const auto request_of = [](uint64_t seed) {
    GenerationRequest request = greedy(6, seed, 6);
    if (seed % 2 == 1) request.prompt_table = random_table(3, seed);
    return request;
  };
  std::vector<Tokens> expected;
  expected.reserve(4);
  for (uint64_t seed = 0; seed < 4; ++seed) expected.push_back(tokens_of(engine(), request_of(seed)));

  const auto client = [&](uint32_t seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 25; ++round) {
      const uint64_t which = random() % 4;
      Tokens called;
      const auto collect = [&](const Event& event) { called.push_back(event.token.value_or(-1)); };
      const bool has_callback = random() % 2 == 0;
      Generation generation =
          has_callback ? engine().submit(request_of(which), collect) : engine().submit(request_of(which));
      for (auto count = random() % 3; count > 0; --count) generation.next();
      const auto ending = random() % 4;
      if (ending == 0) continue;
      if (ending == 1) generation.cancel();
      if (ending == 2) engine().cancel(generation.id());
      EXPECT_GE(engine().statistics().num_running, 0);
      GeneratedChoice choice = generation.wait().choices.at(0);
      EXPECT_TRUE(ending != 3 || choice.tokens == expected[which]);
      EXPECT_TRUE(std::equal(choice.tokens.begin(), choice.tokens.end(), expected[which].begin()));
      if (choice.finish == FinishReason::cancelled) choice.tokens.push_back(-1);
      EXPECT_EQ(called, has_callback ? choice.tokens : Tokens{});
    }
  };
  {
    std::vector<std::jthread> clients;
    clients.reserve(8);
    for (uint32_t seed = 0; seed < 8; ++seed) clients.emplace_back(client, seed);
  }
  EXPECT_TRUE(falls_idle(engine()));
}

// Run it under AddressSanitizer.
TEST_P(Generations, EngineMayBeDestroyedWithRequestsInFlight) {
  options.max_batch = 4;
  options.max_virtual_tokens = 2;
  for (int round = 0; round < 4; ++round) {
    Engine& doomed = start();
    std::atomic<int> num_ended = 0;
    std::string refusal;
    const auto resubmit = [&](const Event& event) {
      if (event.finish == FinishReason::none) return;
      ++num_ended;
      refusal = error_of([&] { doomed.submit(endless(1)).cancel(); });
    };
    GenerationRequest request = endless(1);
    request.prompt_table = random_table(2, 1);
    std::vector<Generation> generations;
    generations.reserve(8);
    for (int i = 0; i < 8; ++i) generations.push_back(doomed.submit(request, resubmit));
    request.beam_width = 2;
    Generation contested = doomed.submit(request);
    for (int i = 0; i < round; ++i) generations[0].next();

    auto waiting = std::async(std::launch::async, [&] { return generations[7].wait().choices.at(0).finish; });
    const std::jthread cancelling([&] {
      while (!contested.wait_for(0ms)) contested.cancel();
    });
    stop();
    EXPECT_EQ(num_ended, 8);
    EXPECT_THAT(refusal, HasSubstr("being destroyed"));
    EXPECT_EQ(waiting.get(), FinishReason::cancelled);
    for (Generation& generation : generations) {
      generation.cancel();
      EXPECT_EQ(generation.wait().choices.at(0).finish, FinishReason::cancelled);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Library, Generations, testing::Values("cpu", "cuda"), device_name);

class Llm : public testing::Test {
 protected:
  Llm() {
    write_file(model, "tokenizer.json", protocol::byte_tokenizer_json());
    write_file(model, "own.jinja", "{% for each in messages %}[{{ each.content }}]{% endfor %}");
    llm.emplace(model.folder(), tiny_options(), ChatOptions{.chat_template = model.folder() / "own.jinja"});
  }

  TinyModel model{{.max_context = tiny_context}};
  std::optional<LLM> llm;
};

TEST_F(Llm, AnswersTextChatsAndFormatsAsTheServerDoes) {
  EXPECT_EQ(llm->encode("ab"), (Tokens{257, 'a', 'b'}));
  const Tokens expected = tokens_of(llm->engine(), {.prompt = llm->encode("ab"), .max_tokens = 9, .seed = 3});
  Answer answer = llm->submit(R"({"prompt": "ab", "max_tokens": 9, "seed": 3})");
  std::string text;
  while (const auto piece = answer.next_text()) text += *piece;
  EXPECT_EQ(text, llm->decode(expected));
  EXPECT_EQ(llm->decode(Tokens{'a', 499, -1}), "a");
  EXPECT_THAT(answer.response(), HasSubstr(R"("completion_tokens":9)"));

  const std::string chat = llm->submit(R"({"messages": [{"role": "user", "content": "a"}], "return_token_ids": true,
                                           "structured_outputs": {"choice": ["only"]}})")
                               .response();
  EXPECT_THAT(chat, HasSubstr(R"("prompt_token_ids":[91,97,93])"));
  EXPECT_THAT(chat, HasSubstr(R"("content":"only")"));

  const auto refusal = [&](const char* request) { return error_of([&] { llm->submit(request).cancel(); }); };
  EXPECT_THAT(refusal(R"({"prompt": "a", "temprature": 0})"), HasSubstr("'temprature' is not a field"));
  EXPECT_THAT(refusal(R"({"prompt": "a", "model": "other"})"), HasSubstr("'other' does not exist"));
  EXPECT_THAT(refusal(R"({"prompt": [500]})"), HasSubstr("token id 500"));
}

TEST_F(Llm, StreamsChunksAndItsAnswersMayOutliveIt) {
  std::atomic<int> num_changes = 0;
  Answer answer = llm->submit(R"({"prompt": "ab", "stream": true, "logit_bias": {"120": 100}})", [&] {
    ++num_changes;
    num_changes.notify_one();
  });
  num_changes.wait(0);
  const Answer::Chunks first = answer.take_chunks();
  EXPECT_THAT(first.objects, testing::Contains(HasSubstr(R"("text":"x)")));
  EXPECT_FALSE(first.is_finished || answer.wait_for(0ms));
  llm.reset();
  EXPECT_TRUE(answer.wait_for(0ms));
  const Answer::Chunks last = answer.take_chunks();
  EXPECT_TRUE(last.is_finished);
  EXPECT_THAT(last.error, HasSubstr("cancelled"));
  EXPECT_THROW(answer.response(), Error);
  answer.cancel();
}

}  // namespace
}  // namespace tessera
