// Bad options, bad requests and failures: each gets one clear message, and nothing else suffers.
#include <limits>
#include <utility>

#include "engine/harness.h"

namespace tessera {
namespace {

using testing::IsSubstring;

constexpr float nan = std::numeric_limits<float>::quiet_NaN();

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(EngineOptions, OutOfRangeOptionIsRefusedByName) {
  const TinyModel model;
  const TinyModel other_vocabulary({.vocab_size = 300});
  const std::vector<std::pair<const char*, EngineOptions>> cases{
      {"--device is 'tpu'", {.device = "tpu"}},
      {"--device", {.device = "cuda:"}},
      {"--device", {.device = "cuda:-1"}},
      {"--device", {.device = "cuda:1x"}},
      {"--device", {.device = "cuda:99999999999"}},
      {"--dtype is 'int8'", {.dtype = "int8"}},
      {"--max-context is 1,", {.max_context = 1}},
      {"at most 1024 tokens", {.device = "cpu", .max_context = 1025}},
      {"--max-batch is 0", {.max_batch = 0}},
      {"--max-batch", {.max_batch = std::numeric_limits<int32_t>::max()}},
      {"--max-step-tokens is -4", {.max_step_tokens = -4}},
      {"--kv-tokens", {.kv_tokens = std::numeric_limits<int64_t>::max()}},
      {"--kv-tokens is 64, too few", {.device = "cpu", .max_context = 128, .kv_tokens = 64}},
      {"--memory-fraction is 0,", {.memory_fraction = 0}},
      {"--memory-fraction is 1.5", {.memory_fraction = 1.5}},
      {"--memory-fraction is nan", {.memory_fraction = nan}},
      {"--page-size is 0", {.page_size = 0}},
      {"--threads is 0", {.threads = 0}},
      {"quantization mode", {.quantize = "int3"}},
      {"--kv-dtype is 'fp4'", {.kv_dtype = "fp4"}},
      {"--attention-window is 0", {.attention_window = 0}},
      {"--draft: ", {.device = "cpu", .draft = model.folder() / "nothing"}},
      {"--draft has 300 token ids", {.device = "cpu", .draft = other_vocabulary.folder()}},
      {"--draft-tokens is 17", {.draft_tokens = 17}},
      {"--adapter names 'a' twice", {.adapters = {{"a", "x"}, {"a", "y"}}}},
      {"--adapter a: ", {.device = "cpu", .adapters = {{"a", model.folder()}}}},
      {"--max-beam-width is 65", {.max_beam_width = 65}},
      {"--max-batch is only 2", {.device = "cpu", .max_batch = 2, .max_beam_width = 3}},
  };
  for (auto each : cases) {
    each.second.random_weights = true;
    EXPECT_PRED_FORMAT2(IsSubstring, each.first, error_of([&] { Engine(model.folder(), each.second); }));
    EXPECT_PRED_FORMAT2(IsSubstring, each.first, error_of([&] { plan_memory(model.folder(), each.second); }));
  }
}

TEST(EngineOptions, GpuThatCannotBeUsedIsAnErrorAndNotTheCpu) {
  EXPECT_THROW(Engine(TinyModel().folder(), {.device = "cuda:999", .random_weights = true}), Error);
}

TEST(EngineOptions, DtypeFollowsTheCheckpointButAGpuRunsFp32AsBf16) {
  const auto dtype_of = [](const char* stored, bool on_gpu, const char* asked = "auto") {
    EngineOptions options = tiny_options();
    options.dtype = asked;
    const Engine engine(TinyModel({.dtype = stored}).folder(), options, on_gpu ? std::make_unique<FakeGpu>() : nullptr);
    return engine.memory_plan().dtype;
  };
  EXPECT_EQ(dtype_of("float32", false), DType::fp32);
  EXPECT_EQ(dtype_of("float32", true), DType::bf16);
  EXPECT_EQ(dtype_of("float16", true), DType::fp16);
  EXPECT_EQ(dtype_of("bfloat16", false, "fp32"), DType::fp32);
}

TEST(EngineOptions, ModelThatIsTooBigStopsTheEngineButNotThePlan) {
  const TinyModel model;
  const EngineOptions options{.device = "cpu", .memory_fraction = 1e-9, .random_weights = true};
  EXPECT_FALSE(plan_memory(model.folder(), options).fits());
  EXPECT_PRED_FORMAT2(IsSubstring, "does not fit", error_of([&] { Engine(model.folder(), options); }));
}

TEST(EngineRequests, BadRequestIsRefusedBeforeSchedulingAndOthersGoOn) {
  Engine engine(TinyModel().folder(), tiny_options());
  const auto queue = std::make_shared<EventQueue>();
  engine.submit(greedy(5, 1, 50), queue);
  const std::vector<std::pair<const char*, GenerationRequest>> cases{
      {"no tokens", {}},
      {"has 1024 tokens, but the context holds 1024", {.prompt = Tokens(1024)}},
      {"token id 500 at index 1", {.prompt = {0, 500}}},
      {"token id -1", {.prompt = {-1}}},
      {"stop_token_ids has the token id 191222", {.prompt = {0}, .stop_tokens = {191222}}},
      {"has 1025 tokens", {.prompt = Tokens(1025), .max_tokens = 0}},
      {"max_tokens is -1", {.prompt = {0}, .max_tokens = -1}},
      {"n is 0", {.prompt = {0}, .num_choices = 0}},
      {"n is 129", {.prompt = {0}, .num_choices = 129}},
      {"logit_bias has the token id 191222", {.prompt = {0}, .logit_bias = {{191222, -100}}}},
      {"logit_bias has the token id -1", {.prompt = {0}, .logit_bias = {{-1, 1}}}},
      {"logit_bias is 101", {.prompt = {0}, .logit_bias = {{1, 101}}}},
      {"logit_bias is nan", {.prompt = {0}, .logit_bias = {{1, nan}}}},
      {"presence_penalty is 2.5", {.prompt = {0}, .presence_penalty = 2.5}},
      {"frequency_penalty is nan", {.prompt = {0}, .frequency_penalty = nan}},
      {"top logprobs is 21", {.prompt = {0}, .logprobs = 21}},
      {"for the prompt is -1", {.prompt = {0}, .prompt_logprobs = -1}},
      {"temperature is -1", {.prompt = {0}, .temperature = -1}},
      {"temperature is nan", {.prompt = {0}, .temperature = nan}},
      {"temperature is inf", {.prompt = {0}, .temperature = std::numeric_limits<float>::infinity()}},
      {"top_k is -2", {.prompt = {0}, .top_k = -2}},
      {"top_p is 1.5", {.prompt = {0}, .top_p = 1.5}},
      {"top_p is nan", {.prompt = {0}, .top_p = nan}},
      {"min_p is 2", {.prompt = {0}, .min_p = 2}},
      {"top_p_decay is 0", {.prompt = {0}, .top_p_decay = 0}},
      {"top_p_min is nan", {.prompt = {0}, .top_p_min = nan}},
      {"top_p_reset_id has the token id 500", {.prompt = {0}, .top_p_reset_id = 500}},
      {"repetition_penalty is 0", {.prompt = {0}, .repetition_penalty = 0}},
      {"embedding_bias has 2 values", {.prompt = {0}, .embedding_bias = {1, 2}}},
      {"embedding_bias has nan", {.prompt = {0}, .embedding_bias = std::vector(500, nan)}},
      {"min_tokens is 4, but max_tokens", {.prompt = {0}, .max_tokens = 3, .min_tokens = 4}},
      {"no_repeat_ngram_size is -1", {.prompt = {0}, .no_repeat_ngram_size = -1}},
      {"bad_words has no tokens at index 1", {.prompt = {0}, .bad_words = {{1}, {}}}},
      {"bad_words has 70000 tokens", {.prompt = {0}, .bad_words = {Tokens(70000)}}},
      {"bad_words_token_ids has the token id 500", {.prompt = {0}, .bad_words = {{1, 500}}}},
      {"stop_token_sequences has the token id -1", {.prompt = {0}, .stop_sequences = {{-1}}}},
      {"beam_width is 65", {.prompt = {0}, .beam_width = 65}},
      {"this engine allows 16", {.prompt = {0}, .beam_width = 17}},
      {"beam_width is only 2", {.prompt = {0}, .num_choices = 3, .beam_width = 2}},
      {"candidates a beam", {.prompt = {0}, .stop_tokens = TinyModel::prompt(300, 1), .beam_width = 16}},
      {"length_penalty is nan", {.prompt = {0}, .length_penalty = nan}},
      {"beam_diversity is -1", {.prompt = {0}, .beam_diversity = -1}},
      {"with structured output", {.prompt = {0}, .constraint = std::make_shared<Chain>(3), .beam_width = 2}},
      {"with draft_token_ids", {.prompt = {0}, .beam_width = 2, .draft_tokens = {1}}},
      {"draft_token_ids has the token id 500", {.prompt = {0}, .draft_tokens = {500}}},
      {"draft_logits has 3 values", {.prompt = {0}, .draft_tokens = {1}, .draft_logits = {1, 2, 3}}},
      {"needs draft_token_ids", {.prompt = {0}, .draft_acceptance_threshold = 0.5f}},
      {"no adapter named 'x'", {.prompt = {0}, .adapter = "x"}},
  };
  for (const auto& each : cases) {
    const Requests with_a_good_one{greedy(5, 2, 1), each.second};
    EXPECT_PRED_FORMAT2(IsSubstring, each.first, error_of([&] { engine.submit(with_a_good_one, queue); }));
  }
  EXPECT_EQ(gather(*queue, 1)[0].tokens.size(), 50);
  EXPECT_EQ(engine.statistics().num_generated_tokens, 50);
}

// Makes the first token's embedding infinite in the first steps, as an overflow would.
class OverflowingGpu : public FakeGpu {
 public:
  explicit OverflowingGpu(int num_steps = 1) : num_left_(num_steps) {}

  void embed(const Embed& op) override {
    FakeGpu::embed(op);
    if (num_left_-- > 0) copy(op.residual.data, &infinity, sizeof infinity);
  }

 private:
  static constexpr float infinity = std::numeric_limits<float>::infinity();
  int num_left_;
};

TEST(EngineFailures, NonFiniteLogitsFailOnlyTheirRequestAndAreNotCached) {
  const TinyModel model;
  EngineOptions options = tiny_options();
  options.cuda_graphs = false;
  const Requests requests{greedy(140, 1, 8), greedy(9, 2, 8)};
  Engine healthy(model.folder(), options);
  const auto expected = tokens_of(generate(healthy, requests));

  Engine engine(model.folder(), options, std::make_unique<OverflowingGpu>());
  const auto answers = generate(engine, requests);
  EXPECT_EQ(answers[0].last.finish, FinishReason::error);
  EXPECT_PRED_FORMAT2(IsSubstring, "not finite", answers[0].last.error);
  EXPECT_EQ(tokens_of(answers), (std::vector{Tokens{}, expected[1]}));
  EXPECT_NO_THROW(engine.check_health());
  EXPECT_EQ(tokens_of(generate(engine, requests)), expected);
}

TEST(EngineFailures, NeitherEditsNorAnEmptyAnswerHideNonFiniteLogitsFromAnyChoice) {
  EngineOptions options = tiny_options();
  options.cuda_graphs = false;
  const Requests requests{{.prompt = {1, 2}, .num_choices = 3, .logit_bias = {{5, 100}}},
                          {.prompt = {1, 2}, .num_choices = 2, .beam_width = 3},
                          {.prompt = {1, 2}, .constraint = std::make_shared<Chain>(3), .draft_tokens = {3}},
                          {.prompt = {1, 2}, .max_tokens = 0, .prompt_logprobs = 1}};
  for (const GenerationRequest& request : requests) {
    Engine engine(TinyModel().folder(), options, std::make_unique<OverflowingGpu>(2));  // drafts earn a second try
    for (const Answer& answer : generate(engine, {request})) {
      EXPECT_PRED_FORMAT2(IsSubstring, "not finite", answer.last.error);
    }
    EXPECT_TRUE(every_page_returns(engine));
  }
}

TEST(EngineFailures, DeviceFailureFailsEveryOpenRequestAndRefusesNewOnes) {
  auto gpu = std::make_unique<FakeGpu>();
  EngineOptions options = tiny_options();
  options.max_batch = 2;
  options.on_step = [device = gpu.get()](const StepRecord&) { device->broken = true; };
  Engine engine(TinyModel().folder(), options, std::move(gpu));
  Requests requests(5, greedy(5, 1, 50));
  requests[0].presence_penalty = 1;
  requests[4].num_choices = 3;
  for (const Answer& answer : generate(engine, requests)) {
    EXPECT_EQ(answer.last.finish, FinishReason::error);
    EXPECT_PRED_FORMAT2(IsSubstring, "fell off the bus", answer.last.error);
  }
  EXPECT_THROW(engine.check_health(), Error);
  EXPECT_PRED_FORMAT2(IsSubstring, "fell off the bus", error_of([&] { generate(engine, {greedy(5, 1, 1)}); }));
}

TEST(EventQueue, WakeEndsOneWaitAndEventsKeepTheirOrder) {
  EventQueue queue;
  const std::jthread waker([&] { queue.wake(); });
  EXPECT_TRUE(queue.wait().empty());
  for (const RequestId id : {1, 2}) {
    std::vector<Event> events{{.request = id}};
    queue.push(events);
  }
  const std::vector<Event> events = queue.wait();
  ASSERT_EQ(events.size(), 2);
  EXPECT_EQ(events[1].request, 2);
}

TEST(EventQueue, CallbackComesOnceUntilTheEventsAreTaken) {
  int num_calls = 0;
  EventQueue queue([&] { ++num_calls; });
  for (const int expected : {1, 2}) {
    for (int i = 0; i < 3; ++i) {
      std::vector<Event> events(1);
      queue.push(events);
    }
    EXPECT_EQ(num_calls, expected);
    EXPECT_EQ(queue.poll().size(), 3);
    EXPECT_TRUE(queue.poll().empty());
  }
}

}  // namespace
}  // namespace tessera
