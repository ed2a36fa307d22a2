// Speculation, beams, windows and adapters: each alone, and then all of them crossed.
#include <cmath>
#include <set>

#include "engine/harness.h"

namespace tessera {
namespace {

// A PEFT folder for TinyModel, of seeded fp32 matrices.
class TinyAdapter {
 public:
  enum class Kind : uint8_t { lora, prompt };
  static constexpr int32_t num_virtual_tokens = 5;

  TinyAdapter(Kind kind, uint64_t seed) : seed_(seed) {
    if (kind == Kind::prompt) {
      folder_.write("adapter_config.json",
                    R"({"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM", "num_virtual_tokens": 5})");
      add("prompt_embeddings", num_virtual_tokens, 256);
    } else {
      folder_.write("adapter_config.json",
                    R"({"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8})");
      for (const auto& [module, num_outputs] : {std::pair{"self_attn.v_proj", 128}, {"mlp.down_proj", 256}}) {
        add(format_text("base_model.model.model.layers.0.{}.lora_A.weight", module), 4, 256);
        add(format_text("base_model.model.model.layers.0.{}.lora_B.weight", module), num_outputs, 4);
      }
    }
    folder_.write("adapter_model.safetensors", safetensors_file(header_ + "}", data_));
  }

  std::string folder() const { return folder_.path(); }

 private:
  void add(const std::string& name, int32_t num_rows, int32_t num_columns) {
    const size_t begin = data_.size();
    for (int32_t i = 0; i < num_rows * num_columns; ++i) {
      const float value = random_weight(seed_, begin, i, 0.1f);
      data_.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
    header_ += format_text(R"({}"{}": {{"dtype": "F32", "shape": [{}, {}], "data_offsets": [{}, {}]}})",
                           header_.empty() ? "{" : ",", name, num_rows, num_columns, begin, data_.size());
  }

  ScratchFolder folder_;
  uint64_t seed_;
  std::string header_;
  std::string data_;
};

GenerationRequest beams(int32_t prompt_size, uint64_t seed, int32_t max_tokens, int32_t width) {
  return {.prompt = TinyModel::prompt(prompt_size, seed),
          .max_tokens = max_tokens,
          .num_choices = width,
          .beam_width = width};
}

// Its every token is 7.
GenerationRequest sevens(int32_t count) {
  return {.prompt = {1, 2, 3}, .max_tokens = count, .temperature = 0, .logit_bias = {{7, 100}}};
}

class Features : public OnAnyDevice {
 protected:
  void add_adapters() {
    options.adapters = {
        {"a", lora_a_.folder()}, {"b", lora_b_.folder()}, {"p", prompt_p_.folder()}, {"q", prompt_q_.folder()}};
  }

 private:
  TinyAdapter lora_a_{TinyAdapter::Kind::lora, 1};
  TinyAdapter lora_b_{TinyAdapter::Kind::lora, 2};
  TinyAdapter prompt_p_{TinyAdapter::Kind::prompt, 3};
  TinyAdapter prompt_q_{TinyAdapter::Kind::prompt, 4};
};

TEST_P(Features, GuessIsCheckedAFewTokensAStepUntilItFails) {
  GenerationRequest request = sevens(20);
  request.draft_tokens = Tokens(20, 7);
  request.draft_tokens[12] = 8;
  EXPECT_EQ(generate(start(), {request})[0].tokens, Tokens(20, 7));
  const EngineStatistics statistics = engine().statistics();
  EXPECT_EQ(statistics.num_steps, 3 + 7);
  EXPECT_EQ(statistics.num_draft_tokens, 12);
  EXPECT_EQ(statistics.num_accepted_draft_tokens, 10);
}

TEST_P(Features, ThresholdKeepsUnlikelyDraftsHoweverManyRequestsAreJudgedAtOnce) {
  Requests requests(7, sampled(9, 1, 12));
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].draft_tokens = TinyModel::prompt(12, i);
    requests[i].draft_acceptance_threshold = i < 6 ? 0 : 1;
    if (i % 2 == 1) requests[i].draft_logits.resize(12 * TinyModel::vocab_size);
  }
  const auto tokens = tokens_of(generate(start(), requests));
  for (size_t i = 0; i < 6; ++i) EXPECT_EQ(tokens[i], requests[i].draft_tokens);
  EXPECT_NE(tokens[6][0], requests[6].draft_tokens[0]);
}

TEST_P(Features, EachDraftIsJudgedByItsOwnRowOfLogits) {
  GenerationRequest request = sampled(9, 1, 12);
  request.draft_tokens = TinyModel::prompt(12, 2);
  request.draft_acceptance_threshold = 1;
  request.draft_logits.resize(12 * TinyModel::vocab_size);
  for (int32_t i = 0; i < 12; ++i) request.draft_logits[i * TinyModel::vocab_size + request.draft_tokens[i]] = -6;
  EXPECT_EQ(generate(start(), {request})[0].tokens, request.draft_tokens) << "the model likes each more than that";
  std::ranges::rotate(request.draft_logits, request.draft_logits.begin() + TinyModel::vocab_size);
  EXPECT_NE(generate(engine(), {request})[0].tokens, request.draft_tokens);
}

TEST_P(Features, MinPAndADecayedTopPReachTheSampler) {
  Requests requests(3, {.prompt = {1, 2}, .max_tokens = 8, .temperature = 100, .seed = 1, .logprobs = 1});
  requests[1].min_p = 1;
  requests[2].top_p_decay = 1e-9f;
  std::vector<int64_t> num_likeliest;
  for (const Answer& answer : generate(start(), requests)) {
    num_likeliest.push_back(std::ranges::count_if(
        answer.scores, [](const TokenScores& each) { return each.logprob == each.top[0].logprob; }));
  }
  EXPECT_EQ(num_likeliest, (std::vector<int64_t>{0, 8, 7}));
}

TEST_P(Features, NgramsSaveStepsOnRepeatedTextButNotInALargeBatch) {
  options.draft = "ngram";
  options.max_batch = 70;
  options.kv_tokens = 70 * 64;
  EXPECT_EQ(generate(start(), {sevens(50)})[0].tokens, Tokens(50, 7));
  EXPECT_LT(engine().statistics().num_steps, 20);
  generate(start(), Requests(70, sevens(8)));
  EXPECT_EQ(engine().statistics().num_draft_tokens, 0);
}

TEST_P(Features, DraftModelThatIsAlwaysWrongIsMostlyLeftAlone) {
  options.draft = model_folder();
  EXPECT_EQ(generate(start(), {sevens(300)})[0].tokens, Tokens(300, 7)) << "the draft model knows of no bias";
  EXPECT_GT(engine().statistics().num_draft_tokens, 0);
  EXPECT_LT(engine().statistics().num_draft_tokens, 4 * 300 / 10);
}

TEST_P(Features, HypothesesComeBestFirstWithTheScoresOfTheirOwnTokens) {
  GenerationRequest request = beams(60, 1, 12, 4);
  request.length_penalty = 2;
  request.logprobs = 0;
  const auto answers = generate(start(), {greedy(5, 2, 30), request});
  EXPECT_EQ(engine().statistics().num_computed_tokens, (5 + 29) + (60 + 4 * 11));
  const auto tokens = tokens_of(answers);
  EXPECT_EQ(std::set(tokens.begin(), tokens.end()).size(), 5);
  for (size_t i = 1; i < answers.size(); ++i) {
    GenerationRequest echo{.prompt = request.prompt, .max_tokens = 0, .prompt_logprobs = 0};
    echo.prompt.insert(echo.prompt.end(), tokens[i].begin(), tokens[i].end());
    const std::vector<TokenScores> expected = generate(engine(), {echo})[0].prompt_scores;
    ASSERT_EQ(answers[i].scores.size(), 12);
    // A GPU's decoding and prefill round their bf16 activations differently.
    const double tolerance = GetParam() == "cuda" ? 0.03 : 1e-5;
    for (size_t j = 0; j < 12; ++j) EXPECT_NEAR(answers[i].scores[j].logprob, expected[59 + j].logprob, tolerance);
    EXPECT_NEAR(*answers[i].last.beam_score, answers[i].last.cumulative_logprob / 144, 1e-5);
    EXPECT_LE(answers[i].last.beam_score, answers[i - 1].last.beam_score.value_or(0));
  }
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Features, SearchGoesOnUntilItsLastChoiceIsCancelled) {
  options.on_step = [this, num_steps = 0](const StepRecord&) mutable {
    if (++num_steps != 3) return;
    engine().cancel(1, 0);
    engine().cancel(2);
  };
  const auto answers = generate(start(), {beams(9, 1, 10, 2), beams(9, 2, 900, 3)});
  for (size_t i = 0; i < answers.size(); ++i) {
    EXPECT_EQ(answers[i].last.finish, i == 1 ? FinishReason::length : FinishReason::cancelled);
  }
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Features, WindowLetsGenerationRunPastTheCacheAndChangesOnlyWhatLiesBeyondIt) {
  GenerationRequest request = sampled(9, 1, 300);
  request.logprobs = 0;
  const Answer unlimited = generate(start(), {request})[0];
  options.attention_window = 64;
  const Answer roomy = generate(start(), {request})[0];
  EXPECT_NEAR(roomy.scores[55].logprob, unlimited.scores[55].logprob, GetParam() == "cuda" ? 0.03 : 0);
  EXPECT_NE(roomy.scores[56].logprob, unlimited.scores[56].logprob);
  options.kv_tokens = 128;
  EXPECT_EQ(numbers_of(generate(start(), {request})[0]), numbers_of(roomy));
  EXPECT_EQ(generate(engine(), {greedy(500, 2, 5)})[0].tokens.size(), 5);
  EXPECT_TRUE(every_page_returns(engine()));
}

TEST_P(Features, EachAdapterHasItsOwnAnswerAndItsOwnCachedPages) {
  add_adapters();
  start();
  GenerationRequest request = greedy(70, 1, 1);
  request.logprobs = 1;
  std::set<float> logprobs;
  for (const char* name : {"", "a", "b", "p", "q"}) {
    request.adapter = name;
    const Answer first = generate(engine(), {request})[0];
    EXPECT_EQ(first.last.num_cached_tokens, 0) << name;
    EXPECT_GT(generate(engine(), {request})[0].last.num_cached_tokens, 0) << name;
    logprobs.insert(first.scores.at(0).logprob);
  }
  EXPECT_EQ(logprobs.size(), 5);
}

TEST_P(Features, PromptMayPlaceItsAdaptersVirtualTokensItself) {
  add_adapters();
  GenerationRequest request = sampled(9, 1, 5);
  request.adapter = "q";
  request.logprobs = 1;
  request.repetition_penalty = 1.5f;
  const Answer prepended = generate(start(), {request})[0];
  request.prompt_logprobs = 0;
  EXPECT_EQ(generate(engine(), {request})[0].prompt_scores.size(), 8);
  request.prompt.insert(request.prompt.begin(), {500, 501, 502, 503, 504});
  EXPECT_THROW(engine().validate(request), Error);
  request.prompt_logprobs.reset();
  EXPECT_EQ(numbers_of(generate(engine(), {request})[0]), numbers_of(prepended));
  request.prompt[0] = 505;
  EXPECT_THROW(engine().validate(request), Error);
}

// These need sums whose order does not depend on the batch.
class InvariantFeatures : public Features {
 protected:
  // Every pair of a way to decode, an adapter and log-probabilities, with prompts that begin alike.
  static Requests crossed_requests() {
    enum Way : uint8_t { greedily, choices, search, guessed, constrained, guessed_and_constrained, num_ways };
    Requests requests;
    for (int way = 0; way < num_ways; ++way) {
      for (int adapter = 0; adapter < 3; ++adapter) {
        GenerationRequest& request = requests.emplace_back(sampled(17 + 3 * way, adapter % 2, 14 + adapter));
        request.adapter = std::array{"", "a", "p"}[adapter];
        if ((way + adapter) % 2 == 0) request.logprobs = 2;
        if ((way + adapter) % 3 == 0) request.prompt_logprobs = 1;
        if ((way + adapter) % 3 == 1) {
          request.repetition_penalty = 1.2f;
          request.frequency_penalty = 0.1f;
          request.no_repeat_ngram_size = 4;
          request.top_p_decay = 0.9f;
        }
        if (way == greedily) request.temperature = 0;
        if (way == choices || way == search) request.num_choices = 2;
        if (way == search) request.beam_width = 3;
        if (way >= constrained) request.constraint = std::make_shared<Chain>(15);
        if (way == guessed || way == guessed_and_constrained) request.draft_tokens = {0};
      }
    }
    return requests;
  }

  // One of each way to decode, with no adapter.
  static Requests one_of_each() {
    Requests requests = crossed_requests();
    std::erase_if(requests, [](const GenerationRequest& each) { return !each.adapter.empty(); });
    for (GenerationRequest& request : requests) request.logprobs = 1;
    return requests;
  }

  // Twice, so that the second time finds what the first has cached.
  void expect_as_alone_when_crowded(int32_t max_step_tokens, int64_t kv_tokens) {
    options.page_size = 4;
    Requests requests = one_of_each();
    const auto alone = run_alone(requests);
    options.draft = "ngram";
    options.max_step_tokens = max_step_tokens;
    options.kv_tokens = kv_tokens;
    EXPECT_EQ(numbers_of(generate(start(), requests)), alone);
    EXPECT_EQ(numbers_of(generate(engine(), requests)), alone);
    EXPECT_GT(engine().statistics().num_preemptions, 0);
    EXPECT_TRUE(every_page_returns(engine()));
  }

  // Runs each request alone on a cold engine with no drafts, and makes its guess nearly right.
  std::vector<std::vector<float>> run_alone(Requests& requests) {
    std::vector<std::vector<float>> numbers;
    for (GenerationRequest& request : requests) {
      const bool is_guessed = !std::exchange(request.draft_tokens, {}).empty();
      const std::vector<Answer> answers = generate(start(), {request});
      for (const Answer& answer : answers) numbers.push_back(numbers_of(answer));
      if (!is_guessed) continue;
      request.draft_tokens = answers[0].tokens;
      request.draft_tokens[11] ^= 1;
    }
    return numbers;
  }
};

TEST_P(InvariantFeatures, EveryPairGivesWhatEachRequestGivesAloneOnAColdEngine) {
  add_adapters();
  options.page_size = 8;
  Requests requests = crossed_requests();
  const auto alone = run_alone(requests);
  const TinyModel smaller({.num_layers = 1});
  for (const std::string& draft : {std::string(), std::string("ngram"), smaller.folder().string()}) {
    for (const bool is_tight : {false, true}) {
      SCOPED_TRACE(format_text("--draft '{}', {} cache", draft, is_tight ? "a tight" : "a roomy"));
      options.draft = draft;
      options.max_batch = 8;
      options.kv_tokens = is_tight ? 104 : 2048;
      options.max_step_tokens = is_tight ? 24 : 256;
      options.mask_patience = is_tight ? std::chrono::hours(0) : std::chrono::hours(1);
      ASSERT_EQ(numbers_of(generate(start(), requests)), alone);
      const EngineStatistics statistics = engine().statistics();
      EXPECT_GT(statistics.num_cached_tokens, 0);
      EXPECT_GT(statistics.num_accepted_draft_tokens, 0);
      EXPECT_EQ(statistics.num_preemptions > 0, is_tight);
      if (draft == "ngram" && !is_tight) {  // again, so that each request has a hit of its own
        const std::vector<Answer> warm = generate(engine(), requests);
        ASSERT_EQ(numbers_of(warm), alone);
        for (const Answer& answer : warm) EXPECT_EQ(answer.last.num_cached_tokens > 0, answer.prompt_scores.empty());
      }
      EXPECT_TRUE(every_page_returns(engine()));
    }
  }
}

TEST_P(InvariantFeatures, LayersWithAndWithoutAWindowShareAQuantizedCache) {
  use_model(
      {.num_layers = 3,
       .family = R"("model_type": "gemma3_text", "head_dim": 64, "sliding_window": 10, "sliding_window_pattern": 2)"});
  options.kv_dtype = "int8";
  expect_as_alone_when_crowded(16, 48);
  EXPECT_EQ(engine().memory_plan().group_windows, (Tokens{0, 10, 10}));
  EXPECT_GT(engine().statistics().num_cached_tokens, 0);
}

TEST_P(InvariantFeatures, SequencesCrossTheShortContextEachAtItsOwnTime) {
  std::string ones = "1", fours = "4";
  for (int i = 1; i < 32; ++i) ones += ",1", fours += ",4";
  use_model({.family = format_text(R"("model_type": "phi3", "original_max_position_embeddings": 28,
      "rope_scaling": {{"type": "longrope", "short_factor": [{}], "long_factor": [{}]}})",
                                   ones, fours)});
  expect_as_alone_when_crowded(16, 96);

  // Past the boundary, a token is what it would be after one long prompt.
  GenerationRequest request = sampled(25, 1, 6);
  request.logprobs = 0;
  const Answer grown = generate(engine(), {request})[0];
  request.prompt.insert(request.prompt.end(), grown.tokens.begin(), grown.tokens.end());
  request.prompt_logprobs = 0;
  const std::vector<TokenScores> as_prompt = generate(engine(), {request})[0].prompt_scores;
  for (int i = 0; i < 6; ++i) EXPECT_EQ(grown.scores[i].logprob == as_prompt[24 + i].logprob, 25 + i > 28) << i;
}

TEST_P(InvariantFeatures, PromptsWhoseTokensSeeEachOtherRunWholeAndShareNothing) {
  use_model(
      {.family =
           R"("model_type": "chatglm", "position_encoding_2d": true, "num_layers": 2, "inner_hidden_size": 256)"});
  expect_as_alone_when_crowded(33, 96);
  EXPECT_EQ(engine().statistics().num_cached_tokens, 0);
  for (const int32_t size : {1, 34}) EXPECT_THROW(engine().validate(greedy(size, 1, 1)), Error);
  options.attention_window = 8;
  EXPECT_THROW(start(), Error);
}

TEST_P(InvariantFeatures, DraftModelThatIsTheModelIsAlwaysRightAtAnyTemperature) {
  const Requests requests{sampled(300, 1, 41), greedy(9, 2, 41)};
  const auto plain = tokens_of(generate(start(), requests));
  options.draft = model_folder();
  EXPECT_EQ(tokens_of(generate(start(), requests)), plain);
  EXPECT_EQ(engine().statistics().num_draft_tokens, 2 * 32);
  EXPECT_EQ(engine().statistics().num_accepted_draft_tokens, 2 * 32);
}

TEST_P(InvariantFeatures, JudgedGuessGivesTheSameAnswerHoweverManyDraftsAStepChecks) {
  Requests requests;
  for (uint64_t seed = 0; seed < 6; ++seed) {
    GenerationRequest& request = requests.emplace_back(sampled(9, seed, 12));
    request.draft_tokens = TinyModel::prompt(10, seed);
    request.draft_logits.resize(10 * TinyModel::vocab_size);
  }
  options.draft_tokens = 1;
  const auto one_at_a_time = tokens_of(generate(start(), requests));
  EXPECT_GT(engine().statistics().num_accepted_draft_tokens, 3);
  options.draft_tokens = 16;
  EXPECT_EQ(tokens_of(generate(start(), requests)), one_at_a_time);
}

TEST_P(InvariantFeatures, BeamsFinishInACacheThatHoldsOneOfThem) {
  const Requests requests{beams(20, 1, 12, 4), beams(10, 2, 12, 2)};
  const auto roomy = numbers_of(generate(start(), requests));
  options.page_size = 8;
  options.kv_tokens = 32;
  EXPECT_EQ(numbers_of(generate(start(), requests)), roomy);
  EXPECT_TRUE(every_page_returns(engine()));
}

// Counts the passes that are enqueued while an earlier step is still unread, and the adapters' operations.
class CountingGpu : public FakeGpu {
 public:
  void run_graph(const GraphKey& key, const std::function<void()>& enqueue) override {
    num_ahead += num_launched++ > num_read ? 1 : 0;
    FakeGpu::run_graph(key, enqueue);
  }
  void adapt(const Adapt& op) override {
    ++num_adapts;
    FakeGpu::adapt(op);
  }

  int num_launched = 0, num_read = 0, num_ahead = 0, num_adapts = 0;
};

TEST(UnusedFeatures, CostAPlainRequestNeitherItsStepAheadNorAnyOperation) {
  const TinyAdapter lora(TinyAdapter::Kind::lora, 1);
  auto owned = std::make_unique<CountingGpu>();
  CountingGpu& gpu = *owned;
  EngineOptions options = tiny_options();
  options.adapters = {{"a", lora.folder()}};
  options.on_step = [&](const StepRecord&) { ++gpu.num_read; };
  Engine engine(TinyModel().folder(), options, std::move(owned));
  EXPECT_EQ(gpu.allocated_bytes, engine.memory_plan().total_bytes());
  Requests requests{greedy(5, 1, 30), beams(5, 2, 3, 2), sevens(3)};
  requests[2].draft_tokens = {7, 7};
  generate(engine, requests);
  EXPECT_EQ(gpu.num_ahead, 30 - 4);
  EXPECT_EQ(gpu.num_adapts, 0);
}

INSTANTIATE_TEST_SUITE_P(Engine, Features, testing::Values("cpu", "fake_gpu", "cuda"), device_name);
INSTANTIATE_TEST_SUITE_P(Engine, InvariantFeatures, testing::Values("cpu", "fake_gpu"), device_name);

}  // namespace
}  // namespace tessera
