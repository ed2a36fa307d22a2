// The blocking batch: each of its tensors against what the same request gives by itself.
#include <cmath>

#include "api/tiny_engine.h"

namespace tessera {
namespace {

using testing::HasSubstr;

template <class T>
Tensor tensor_of(const std::vector<T>& values, Shape shape) {
  return Tensor::from(values).view(std::move(shape));
}

template <class T>
std::vector<T> values_of(const Tensor& tensor) {
  return {tensor.values<T>().begin(), tensor.values<T>().end()};
}

Tokens ids_of(const Tensor& tensor) { return values_of<int32_t>(tensor); }

Tokens joined(Tokens first, const Tokens& second, size_t size = 0, int32_t filler = 0) {
  first.insert(first.end(), second.begin(), second.end());
  first.resize(std::max(size, first.size()), filler);
  return first;
}

// Token 7 is the likeliest, then 8, then 9, whatever the model says.
Tensor ranking() {
  std::vector<float> bias(500);
  for (const int id : {7, 8, 9}) bias[id] = static_cast<float>(50 * (10 - id));
  return Tensor::from(bias);
}

class Batch : public OnEachDevice {
 protected:
  Batch() { options.deterministic = true; }

  GenerationRequest alone(size_t row) const {
    GenerationRequest request = input.options[row % input.options.size()];
    request.prompt = prompts[row];
    return request;
  }

  const std::vector<Tokens> prompts{{11, 12, 13}, {21}};
  GenerationInput input{.ids = tensor_of<int32_t>({11, 12, 13, 21, 0, 0}, {2, 3}),
                        .pad_id = 0,
                        .options = {{.max_tokens = 4, .temperature = 1, .seed = 5}}};
};

TEST_P(Batch, PackedAndPaddedIdsGiveEachPromptThenItsAnswer) {
  start();
  const Tokens expected = joined(joined(prompts[0], tokens_of(engine(), alone(0))),
                                 joined(prompts[1], tokens_of(engine(), alone(1)), 7, 0));
  const GenerationOutput output = generate(engine(), input);
  EXPECT_EQ(output.ids.shape(), (Shape{2, 1, 7}));
  EXPECT_EQ(ids_of(output.ids), expected);
  EXPECT_EQ(ids_of(output.lengths), (Tokens{7, 5}));
  EXPECT_EQ(output.finish, std::vector(2, FinishReason::length));
  EXPECT_TRUE(output.logprobs.empty() && output.context_logits.empty() && output.beam_scores.empty());

  input.lengths = Tensor::from(Tokens{3, 1});
  input.ids = tensor_of<int32_t>({11, 12, 13, 99, 21, 99, 99, 99}, {2, 4});
  EXPECT_EQ(ids_of(generate(engine(), input).ids), expected);
  input.ids = Tensor::from(Tokens{11, 12, 13, 21});
  EXPECT_EQ(ids_of(generate(engine(), input).ids), expected);
  if (GetParam() == "cpu") return;
  input.stream = Stream::on_gpu();
  input.ids = input.ids.to(Memory::device, input.stream);
  input.embedding_bias = Tensor(DType::fp16, {500}, Memory::device, input.stream);
  input.embedding_bias.zero(input.stream);
  EXPECT_EQ(ids_of(generate(engine(), input).ids), expected);
}

TEST_P(Batch, EachRowMayHaveItsOwnOptionsAndThereMayBeMoreRowsThanFit) {
  options.max_batch = 2;
  input.options = {{.max_tokens = 2, .temperature = 0}, {.max_tokens = 3, .top_k = 9, .seed = 1, .num_choices = 3}};
  const GenerationOutput output = generate(start(), input);
  ASSERT_EQ(output.ids.shape(), (Shape{2, 3, 6}));
  EXPECT_EQ(ids_of(output.lengths), (Tokens{5, 0, 0, 4, 4, 4}));
  EXPECT_EQ(ids_of(output.ids[0][0]), joined(prompts[0], tokens_of(engine(), alone(0)), 6));
  const GenerationResult choices = engine().submit(alone(1)).wait();
  for (int choice = 0; choice < 3; ++choice) {
    EXPECT_EQ(ids_of(output.ids[1][choice]), joined(prompts[1], choices.choices[choice].tokens, 6));
  }
}

TEST_P(Batch, EndIdEndsARowAndFillsItAndTheModelsIsTheDefault) {
  write_file(model, "generation_config.json", R"({"eos_token_id": [3, 7]})");
  input.embedding_bias = ranking();
  const GenerationOutput output = generate(start(), input);
  EXPECT_EQ(ids_of(output.ids), (Tokens{11, 12, 13, 7, 3, 3, 3, 21, 7, 3, 3, 3, 3, 3}));
  EXPECT_EQ(ids_of(output.lengths), (Tokens{4, 2}));
  EXPECT_EQ(output.finish, std::vector(2, FinishReason::stop));
  input.end_id = 8;
  EXPECT_EQ(ids_of(generate(engine(), input).ids[1]), (Tokens{21, 7, 7, 7, 7, 8, 8}));
  input.end_id = -1;
  EXPECT_EQ(ids_of(generate(engine(), input).ids[1]), (Tokens{21, 7, 7, 7, 7, 0, 0}));
}

TEST_P(Batch, BiasesAndWordListsAreSharedOrEachRowsOwn) {
  input.embedding_bias = ranking();
  input.bad_words = tensor_of<int32_t>({7, 7, 21, 7, 2, 4, -1, -1}, {2, 4});  // "7 7" and "21 7"
  EXPECT_EQ(ids_of(generate(start(), input).ids), (Tokens{11, 12, 13, 7, 8, 7, 8, 21, 8, 7, 8, 7, 0, 0}));
  input.stop_words = tensor_of<int32_t>({8, 7, 2, -1, 0, 0, -1, -1}, {2, 2, 2});  // "8 7" for row 0, none for row 1
  EXPECT_EQ(ids_of(generate(engine(), input).lengths), (Tokens{6, 5}));

  input.bad_words = input.stop_words = {};
  input.embedding_bias = Tensor(DType::fp16, {2, 500});
  input.embedding_bias.zero();
  auto* halves = static_cast<uint16_t*>(input.embedding_bias.data());
  halves[30] = halves[500 + 31] = 0x5640;  // 100
  EXPECT_EQ(ids_of(generate(engine(), input).ids), (Tokens{11, 12, 13, 30, 30, 30, 30, 21, 31, 31, 31, 31, 0, 0}));
}

TEST_P(Batch, LogProbabilitiesAreTheLogSoftmaxOfTheLogits) {
  GenerationRequest& wanted = input.options[0];
  wanted.logprobs = wanted.prompt_logprobs = 0;
  wanted.context_logits = wanted.generation_logits = true;
  const GenerationOutput output = generate(start(), input);
  ASSERT_EQ(output.context_logits.shape(), (Shape{2, 3, 500}));
  ASSERT_EQ(output.generation_logits.shape(), (Shape{2, 1, 4, 500}));
  const auto log_softmax = [](const Tensor& row, int32_t token) {
    double sum = 0;
    for (const double logit : row.values<float>()) sum += std::exp(logit);
    return row.values<float>()[token] - std::log(sum);
  };
  for (int row = 0; row < 2; ++row) {
    const int64_t size = std::ssize(prompts[row]);
    const Tokens ids = ids_of(output.ids[row]);
    double sum = 0;
    for (int step = 0; step < 4; ++step) {
      const double expected = log_softmax(output.generation_logits[row][0][step], ids[size + step]);
      EXPECT_NEAR(output.logprobs[row].values<float>()[step], expected, 1e-4);
      sum += expected;
    }
    EXPECT_NEAR(output.cumulative_logprobs.values<float>()[row], sum, 4e-4);
    for (int i = 1; i < size; ++i) {
      EXPECT_NEAR(output.prompt_logprobs[row].values<float>()[i],
                  log_softmax(output.context_logits[row][i - 1], ids[i]), 1e-4);
    }
    EXPECT_EQ(values_of<float>(output.context_logits[row][size - 1]),
              values_of<float>(output.generation_logits[row][0][0]));
  }
  EXPECT_EQ(values_of<float>(output.context_logits[1].slice(1)), std::vector<float>(1000));
}

TEST_P(Batch, BeamSearchGivesEveryBeamBestFirst) {
  input.options = {{.max_tokens = 4, .logprobs = 0, .beam_width = 3}};
  const GenerationOutput output = generate(start(), input);
  ASSERT_EQ(output.ids.shape(), (Shape{2, 3, 7}));
  GenerationRequest request = alone(1);
  request.num_choices = 3;
  const GenerationResult expected = engine().submit(request).wait();
  const std::vector<float> scores = values_of<float>(output.beam_scores[1]);
  EXPECT_TRUE(std::is_sorted(scores.rbegin(), scores.rend()));
  for (int beam = 0; beam < 3; ++beam) {
    EXPECT_EQ(ids_of(output.ids[1][beam]), joined(prompts[1], expected.choices[beam].tokens, 7));
    EXPECT_NEAR(scores[beam], output.cumulative_logprobs[1].values<float>()[beam] / 4, 1e-4);
  }
}

TEST_P(Batch, CallbackSeesEachStepOnceAndMayCancelByThrowing) {
  input.options = {{.max_tokens = 2}, {.max_tokens = 4}};
  std::string steps;
  input.on_step = [&](const GenerationOutput& so_far, int32_t step, bool is_last) {
    EXPECT_GE(so_far.lengths.values<int32_t>()[0], 3 + std::min(step + 1, 2));
    EXPECT_GE(so_far.lengths.values<int32_t>()[1], 1 + step + 1);
    steps += std::to_string(step) + (is_last ? "." : ",");
  };
  generate(start(), input);
  EXPECT_EQ(steps, "0,1,2,3.");

  input.options = {{}};
  input.on_step = [](const GenerationOutput&, int32_t, bool) { throw std::range_error("enough"); };
  EXPECT_THROW(generate(engine(), input), std::range_error);
  tokens_of(engine(), greedy(3, 1, 1));
  EXPECT_EQ(engine().statistics().num_running, 0);
}

TEST_P(Batch, DraftsAreCheckedByTheirIdsOrJudgedByTheirLogits) {
  const Tokens expected = ids_of(generate(start(), input).ids);
  input.draft_ids = tensor_of<int32_t>({expected[3], expected[4], expected[5] ^ 1, -1, -1, -1}, {2, 3});
  EXPECT_EQ(ids_of(generate(engine(), input).ids), expected);
  EXPECT_EQ(engine().statistics().num_accepted_draft_tokens, 2);

  // A draft is kept if the model finds it likelier than its guesser did, and hardly ever if the guesser was certain.
  std::vector<float> logits(2 * 500);
  logits[40] = -6;
  logits[500 + 41] = 50;
  input.draft_ids = tensor_of<int32_t>({40, 41}, {2, 1});
  input.draft_logits = tensor_of(logits, {2, 1, 500});
  const GenerationOutput judged = generate(engine(), input);
  EXPECT_EQ(ids_of(judged.ids[0])[3], 40);
  EXPECT_NE(ids_of(judged.ids[1])[1], 41);
}

TEST_P(Batch, PromptTableGivesWhatAnAdapterOfTheSameRowsDoes) {
  const auto table = random_table(4, 1);  // two tasks
  const ScratchFolder folders[2];
  for (int task = 0; task < 2; ++task) {
    folders[task].write("adapter_config.json", R"({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2})");
    folders[task].write(
        "adapter_model.safetensors",
        safetensors_file(R"({"prompt_embeddings": {"dtype": "F32", "shape": [2, 256], "data_offsets": [0, 2048]}})",
                         {reinterpret_cast<const char*>(table->data() + task * 512), 2048}));
    options.adapters.push_back({std::to_string(task), folders[task].path()});
  }
  options.max_virtual_tokens = 4;
  start();
  // The prompts fill a page, so the prefix cache would hand one task's keys to the other if it could.
  const Tokens tuned = joined({501, 500}, TinyModel::prompt(70, 1));
  const Tokens plain = TinyModel::prompt(72, 1);
  const auto logits_of = [&](const Tokens& prompt, const char* adapter) {
    const GenerationRequest request{.prompt = prompt, .max_tokens = 1, .adapter = adapter, .generation_logits = true};
    return engine().submit(request).wait().choices[0].logits;
  };
  ASSERT_NE(logits_of(tuned, "0"), logits_of(tuned, "1"));

  input = {.ids = tensor_of(joined(joined(tuned, tuned), plain), {3, 72}),
           .options = {{.max_tokens = 1, .generation_logits = true}},
           .prompt_table = tensor_of(*table, {2, 2, 256})};
  for (const Tokens& tasks : {Tokens{1, 0, 0}, Tokens{0, 1, 1}, Tokens{1, 1, 0}, Tokens{0, 0, 0}}) {
    input.tasks = Tensor::from(tasks);
    const Tensor logits = generate(engine(), input).generation_logits;
    for (const int row : {0, 1})
      EXPECT_EQ(values_of<float>(logits[row]), logits_of(tuned, tasks[row] == 0 ? "0" : "1"));
    EXPECT_EQ(values_of<float>(logits[2]), logits_of(plain, ""));
  }

  GenerationRequest request{.prompt = {1}, .adapter = "0", .prompt_table = table};
  EXPECT_THAT(error_of([&] { engine().validate(request); }), HasSubstr("prompt-tuning adapter"));
  request.adapter.clear();
  GenerationRequest other = request;
  other.prompt_table = random_table(1, 2);
  EXPECT_THAT(error_of([&] { engine().submit({request, other}, std::make_shared<EventQueue>()); }),
              HasSubstr("5 tokens in all"));
}

TEST_P(Batch, BadInputIsRefusedByNameBeforeAnyRowStarts) {
  const Tensor ids = input.ids;
  const Tensor packed = Tensor::from(Tokens{1, 2, 3});
  const Tensor table = tensor_of(*random_table(1, 1), {1, 1, 256});
  const Tensor virtual_id = tensor_of<int32_t>({500}, {1, 1});
  const std::vector<std::pair<const char*, GenerationInput>> cases{
      {"ids has the shape [0]", {}},
      {"ids is int64", {.ids = tensor_of<int64_t>({1}, {1, 1})}},
      {"lengths is empty", {.ids = packed}},
      {"lengths adds up to 2", {.ids = packed, .lengths = Tensor::from(Tokens{1, 1})}},
      {"row 1 has 3 tokens", {.ids = packed, .lengths = Tensor::from(Tokens{1, 3})}},
      {"row 0 has -1 tokens", {.ids = ids, .lengths = Tensor::from(Tokens{-1, 1})}},
      {"row 0 has 0 tokens", {.ids = virtual_id, .pad_id = 500}},
      {"lengths has the shape [3]", {.ids = ids, .lengths = packed}},
      {"row 0: the prompt has the token id 500", {.ids = virtual_id}},
      {"end_id is 500", {.ids = ids, .end_id = 500}},
      {"options has 3 entries", {.ids = ids, .options = {{}, {}, {}}}},
      {"the prompt is given both", {.ids = ids, .options = {{.prompt = {1}}}}},
      {"row 1: top_p is 2", {.ids = ids, .options = {{}, {.top_p = 2}}}},
      {"no alternatives", {.ids = ids, .options = {{.logprobs = 1}}}},
      {"Set max_tokens", {.ids = ids, .options = {{.generation_logits = true}}}},
      {"must be [500] or [2, 500]", {.ids = ids, .embedding_bias = table}},
      {"bad_words has the shape [3]", {.ids = ids, .bad_words = packed}},
      {"ends at 3", {.ids = ids, .bad_words = tensor_of<int32_t>({1, 2, 3, -1}, {2, 2})}},
      {"after a -1", {.ids = ids, .stop_words = tensor_of<int32_t>({1, 2, -1, 2}, {2, 2})}},
      {"prompt_table has the shape [500]", {.ids = ids, .prompt_table = ranking()}},
      {"max_virtual_tokens is 0", {.ids = virtual_id, .prompt_table = table}},
      {"has the task 1", {.ids = virtual_id, .prompt_table = table, .tasks = Tensor::from(Tokens{1})}},
      {"tasks needs a prompt_table", {.ids = ids, .tasks = packed}},
      {"must be [2, drafts]", {.ids = ids, .draft_ids = virtual_id}},
      {"must be [2, 3, 500]", {.ids = ids, .draft_ids = ids, .draft_logits = table}},
      {"draft_logits needs draft_ids", {.ids = ids, .draft_logits = table}}};
  start();
  for (const auto& each : cases) EXPECT_THAT(error_of([&] { generate(engine(), each.second); }), HasSubstr(each.first));
  EXPECT_EQ(engine().statistics().num_steps, 0);
}

INSTANTIATE_TEST_SUITE_P(Library, Batch, testing::Values("cpu", "cuda"), device_name);

}  // namespace
}  // namespace tessera
