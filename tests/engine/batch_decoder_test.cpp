// The decoder by itself, on the CPU and on a GPU. Its truth is an Engine on the CPU, which also supplies the logits.
#include <cmath>
#include <cstring>
#include <random>

#include "base/refuses.h"
#include "engine/harness.h"
#include "tessera/decoder.h"

namespace tessera {
namespace {

constexpr int32_t vocab_size = TinyModel::vocab_size;

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class DecoderAlone : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cpu") return;
    if (!gpu_present()) GTEST_SKIP() << "no GPU";
    stream = Stream::on_gpu();
  }

  BatchDecoder make(BatchDecoderOptions options) const {
    options.vocab_size = vocab_size;
    return BatchDecoder(options, stream);
  }

  // The rows after each history, and after each of the drafts that follow it.
  std::vector<float> logits_after(const std::vector<Tokens>& histories, const Tokens& drafts = {}) {
    std::vector<float> rows;
    for (const Tokens& history : histories) {
      const Answer answer =
          generate(engine, {{.prompt = joined(history, drafts), .max_tokens = 0, .context_logits = true}})[0];
      rows.insert(rows.end(), answer.logits.end() - (std::ssize(drafts) + 1) * vocab_size, answer.logits.end());
    }
    return rows;
  }

  Tensor on_device(const std::vector<float>& rows) const {
    const Tensor tensor = Tensor::from(rows).view({std::ssize(rows) / vocab_size, vocab_size});
    return stream.gpu() ? tensor.to(Memory::device, stream) : tensor;
  }

  // What a caller does to its cache after a step.
  static void follow(std::vector<Tokens>& histories, const SlotState& state) {
    std::vector<Tokens> next;
    next.reserve(state.parents.size());
    for (size_t beam = 0; beam < state.parents.size(); ++beam) {
      next.push_back(joined(histories.at(state.parents[beam]), {state.new_tokens.at(beam)}));
    }
    histories = next.empty() ? std::vector<Tokens>{joined(histories[0], state.new_tokens)} : next;
  }

  // The CPU gives the same bits. A GPU's exponentials and sums round differently.
  void expect_engines(const GenerationRequest& request, const std::vector<GeneratedChoice>& choices) {
    const double tolerance = stream.gpu() ? 1e-4 : 0;
    const std::vector<Answer> answers = generate(engine, {request});
    ASSERT_EQ(choices.size(), answers.size());
    for (size_t i = 0; i < answers.size(); ++i) {
      const Answer alone{
          choices[i].tokens, {.finish = choices[i].finish, .beam_score = choices[i].beam_score}, choices[i].scores};
      const std::vector<float> actual = numbers_of(alone), expected = numbers_of(answers[i]);
      ASSERT_EQ(alone.tokens, answers[i].tokens);
      ASSERT_EQ(actual.size(), expected.size());
      for (size_t j = 0; j < actual.size(); ++j) ASSERT_NEAR(actual[j], expected[j], tolerance) << j;
      EXPECT_NEAR(choices[i].cumulative_logprob, answers[i].last.cumulative_logprob, tolerance);
    }
  }

  // Every option, and ends that do come.
  Requests varied_requests() {
    Requests requests;
    for (int32_t i = 0; i < 12; ++i) requests.push_back(sampled(3 + i, i, 6 + i % 5));
    for (const int32_t i : {0, 5, 8}) requests[i].temperature = 0;
    for (const int32_t i : {1, 3, 4, 8, 9}) requests[i].logprobs = i % 4;
    requests[1].top_k = 20, requests[1].top_p = 0.9f, requests[1].top_p_decay = 0.7f;
    requests[2].min_p = 0.3f, requests[2].logit_bias = {{7, 9}}, requests[2].frequency_penalty = 2;
    requests[3].repetition_penalty = requests[4].repetition_penalty = 1.5f;
    requests[3].embedding_bias = logits_after({{1}});
    requests[5].logit_bias = {{7, 50}, {8, 40}, {9, 30}}, requests[5].no_repeat_ngram_size = 2;
    requests[5].bad_words = {{7, 8}};
    requests[6].constraint = std::make_shared<Chain>(5);
    requests[4].beam_width = 4, requests[4].num_choices = 3, requests[4].length_penalty = 1.1f;
    requests[9].beam_width = 2, requests[9].beam_diversity = 0.5f;
    requests[10].beam_width = requests[10].num_choices = 3, requests[10].early_stopping = EarlyStopping::when_full;
    const auto free_run = [&](int32_t i) { return generate(engine, {requests[i]})[0].tokens; };
    for (const int32_t i : {4, 7, 10, 11}) requests[i].stop_tokens = {free_run(i)[2]};
    requests[11].min_tokens = 4;
    const Tokens run = free_run(8);
    requests[8].stop_sequences = {{run[2], run[3]}};
    return requests;
  }

  Stream stream;
  TinyModel model;
  Engine engine{model.folder(), tiny_options(), nullptr};
};

TEST_P(DecoderAlone, MatchesTheEngineWhateverSlotsAreActive) {
  constexpr int32_t num_slots = 4;
  const Requests requests = varied_requests();
  BatchDecoder decoder = make({.num_slots = num_slots, .max_beam_width = 4});
  std::vector<const GenerationRequest*> running(num_slots);
  std::vector<std::vector<Tokens>> histories(num_slots);
  std::mt19937 random(1);
  for (size_t num_started = 0, num_done = 0; num_done < requests.size();) {
    std::vector<SlotInput> inputs(num_slots);
    std::vector<bool> active(num_slots);
    std::vector<int32_t> num_steps(num_slots);
    for (int32_t slot = 0; slot < num_slots; ++slot) {
      if (running[slot] == nullptr && num_started < requests.size()) {
        running[slot] = &requests[num_started++];
        histories[slot] = {running[slot]->prompt};
        decoder.start(slot, *running[slot]);
      }
      active[slot] = random() % 3 != 0;
      num_steps[slot] = decoder.state(slot).num_steps;
      if (active[slot] && running[slot] != nullptr) inputs[slot].logits = on_device(logits_after(histories[slot]));
    }
    decoder.step(inputs, active);
    for (int32_t slot = 0; slot < num_slots; ++slot) {
      if (running[slot] == nullptr) continue;
      ASSERT_EQ(decoder.state(slot).num_steps, num_steps[slot] + active[slot]);
      if (active[slot]) follow(histories[slot], decoder.state(slot));
      if (!decoder.state(slot).finished) continue;
      SCOPED_TRACE(running[slot] - requests.data());
      expect_engines(*std::exchange(running[slot], nullptr), decoder.finalize(slot));
      ++num_done;
    }
  }
}

TEST_P(DecoderAlone, DraftsInEveryStepChangeNoTokenAndStopAtTheEnd) {
  BatchDecoder decoder = make({.max_draft_tokens = 3});
  std::mt19937 random(2);
  for (const GenerationRequest& request : varied_requests()) {
    if (request.beam_width > 1) continue;
    const Tokens truth = generate(engine, {request})[0].tokens, padded = joined(truth, {1, 2, 3});
    std::vector<Tokens> histories{request.prompt};
    decoder.start(0, request);
    while (!decoder.state(0).finished) {
      const int64_t num_done = std::ssize(decoder.state(0).choices[0].tokens);
      const auto num_right = static_cast<int64_t>(random() % 4);
      Tokens drafts(padded.begin() + num_done, padded.begin() + num_done + 3);
      if (num_right < 3) drafts[num_right] = (drafts[num_right] + 7) % vocab_size;
      decoder.step({{on_device(logits_after(histories, drafts)), drafts}});
      ASSERT_EQ(decoder.state(0).new_tokens.size(), std::min(num_right + 1, std::ssize(truth) - num_done));
      follow(histories, decoder.state(0));
    }
    expect_engines(request, decoder.finalize(0));
  }
}

TEST_P(DecoderAlone, JudgesEverySlotsDraftsByTheirLogitsAsTheEngineDoes) {
  constexpr int32_t num_slots = 8;  // more judgements than one step of an engine takes
  BatchDecoder decoder = make({.num_slots = num_slots, .max_draft_tokens = 4});
  Requests requests;
  std::vector<SlotInput> inputs;
  for (int32_t slot = 0; slot < num_slots; ++slot) {
    GenerationRequest& request = requests.emplace_back(sampled(5, slot, 5));
    decoder.start(slot, request);
    request.draft_tokens = TinyModel::prompt(4, 100 + slot);
    request.draft_logits =
        logits_after({request.prompt}, {request.draft_tokens.begin(), request.draft_tokens.end() - 1});
    for (int32_t i = 0; i < 4; ++i) request.draft_logits[i * vocab_size + request.draft_tokens[i]] += 0.2f;
    if (slot % 4 == 0) request.draft_acceptance_threshold = 0.1f;
    inputs.push_back({on_device(logits_after({request.prompt}, request.draft_tokens)), request.draft_tokens,
                      request.draft_logits, request.draft_acceptance_threshold});
  }
  decoder.step(inputs);
  int32_t num_whole = 0;
  for (int32_t slot = 0; slot < num_slots; ++slot) {
    const Tokens &kept = decoder.state(slot).new_tokens, truth = generate(engine, {requests[slot]})[0].tokens;
    ASSERT_FALSE(kept.empty());
    EXPECT_EQ(kept, Tokens(truth.begin(), truth.begin() + std::ssize(kept)));
    num_whole += kept.size() == 5;
  }
  EXPECT_GE(num_whole, 2);
  EXPECT_LT(num_whole, num_slots);
}

TEST_P(DecoderAlone, ReadsNarrowAndPaddedLogitsInAnyMemoryAndLeavesThemAlone) {
  constexpr int32_t num_ids = 5003, width = num_ids + 4;
  BatchDecoder decoder({.vocab_size = num_ids, .max_draft_tokens = 1}, stream);
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16}) {
    for (const Memory memory : {Memory::host, Memory::pinned, stream.gpu() ? Memory::device : Memory::host}) {
      std::vector<float> values(2 * width);
      for (int32_t i = 0; i < 2 * width; ++i) values[i] = i % width < num_ids ? random_weight(3, 0, i, 2) : NAN;
      values[5] = values[width + 5] = -INFINITY, values[17] = 7, values[width + num_ids - 1] = 9;
      const Tensor host(dtype, {2, width});
      convert(values.data(), DType::fp32, host.data(), dtype, host.size());
      convert(host.data(), dtype, values.data(), DType::fp32, host.size());
      const Tensor logits = host.to(memory, stream);
      decoder.start(0, {.prompt = {1}, .temperature = 0, .logit_bias = {{5, 100}, {17, 1}}, .logprobs = 0});
      decoder.launch({{logits, {17}}}).synchronize();
      decoder.wait();
      const GeneratedChoice choice = decoder.finalize(0)[0];
      ASSERT_EQ(choice.tokens, (Tokens{17, num_ids - 1}));
      EXPECT_EQ(choice.finish, FinishReason::cancelled);
      for (const int32_t row : {0, 1}) {
        double total = 0;
        for (int32_t id = 0; id < num_ids; ++id) total += std::exp(double{values[row * width + id]});
        EXPECT_NEAR(choice.scores[row].logprob, 7 + 2 * row - std::log(total), 1e-5);
      }
      EXPECT_EQ(std::memcmp(logits.to(Memory::host, stream).data(), host.data(), host.size_bytes()), 0);
    }
  }
}

TEST_P(DecoderAlone, FinalizingASearchEarlyGivesTheBeamsOfThatLength) {
  BatchDecoder decoder = make({.max_beam_width = 5});
  GenerationRequest request = greedy(6, 1, 50);
  request.beam_width = request.num_choices = 5;
  request.logprobs = 1;
  decoder.start(0, request);
  EXPECT_EQ(decoder.finalize(0).at(4).tokens, Tokens{});

  decoder.start(0, request);
  for (std::vector<Tokens> histories(5, request.prompt); decoder.state(0).num_steps < 4;) {
    decoder.step({{on_device(logits_after(histories))}});
    follow(histories, decoder.state(0));
  }
  std::vector<GeneratedChoice> choices = decoder.finalize(0);
  for (GeneratedChoice& choice : choices) {
    EXPECT_EQ(std::exchange(choice.finish, FinishReason::length), FinishReason::cancelled);
  }
  request.max_tokens = 4;
  expect_engines(request, choices);
}

// A full decoder must never leave a slot waiting, as an engine may.
TEST_P(DecoderAlone, EveryActiveSlotAdvancesWhileOthersAreFinalizedAtRandom) {
  constexpr int32_t num_slots = 3, width = 6;
  BatchDecoder decoder =
      make({.num_slots = num_slots, .max_beam_width = width, .max_draft_tokens = 5, .max_context = 12});
  std::vector<float> values(64 * vocab_size);
  for (size_t i = 0; i < values.size(); ++i) values[i] = random_weight(5, 0, i, 2);
  const Tensor rows = on_device(values);
  std::mt19937 random(3);
  const auto below = [&](int32_t bound) { return static_cast<int32_t>(random() % bound); };
  std::vector<int32_t> widths(num_slots);
  for (int32_t step = 0; step < 400; ++step) {
    std::vector<SlotInput> inputs(num_slots);
    std::vector<bool> active(num_slots);
    std::vector<SlotState> before;
    for (int32_t slot = 0; slot < num_slots; ++slot) {
      if (decoder.state(slot).finished || below(8) == 0) {
        if (step > 0) decoder.finalize(slot);
        GenerationRequest request = sampled(1 + below(9), step, 20);
        request.beam_width = widths[slot] = below(3) == 0 ? 1 : width;
        if (widths[slot] == 1 && below(2) == 0) request.constraint = std::make_shared<Chain>(1 + below(6));
        decoder.start(slot, request);
      }
      const int32_t num_drafts = widths[slot] == 1 ? below(6) : 0;
      inputs[slot] = {rows.slice(below(50), widths[slot] + num_drafts), TinyModel::prompt(num_drafts, step)};
      active[slot] = below(4) != 0;
      before.push_back(decoder.state(slot));
    }
    decoder.step(inputs, active);
    for (int32_t slot = 0; slot < num_slots; ++slot) {
      const SlotState& state = decoder.state(slot);
      ASSERT_EQ(state.error, "");
      if (!active[slot]) {
        ASSERT_EQ(state.new_tokens, before[slot].new_tokens);
      } else if (widths[slot] == 1) {
        ASSERT_GT(state.choices[0].tokens.size(), before[slot].choices[0].tokens.size());
      } else if (state.finished) {
        ASSERT_EQ(state.choices[0].tokens.size(), state.num_steps);
      } else {
        ASSERT_EQ(state.parents.size(), width);
      }
    }
  }
}

TEST_P(DecoderAlone, ABrokenConstraintFailsItsOwnSlotAlone) {
  BatchDecoder decoder = make({.num_slots = 2});
  const SlotInput flat{on_device(std::vector<float>(vocab_size))};
  decoder.start(0, {.prompt = {1}, .constraint = std::make_shared<Chain>(0, Chain::Ending::throws)});
  decoder.start(1, {.prompt = {1}, .constraint = std::make_shared<Chain>(3)});
  for (int step = 0; step < 3; ++step) decoder.step({flat, flat}, {step == 2, true});
  EXPECT_TRUE(refuses([&] { decoder.finalize(0); }, "the chain broke"));
  const GeneratedChoice other = decoder.finalize(1)[0];
  EXPECT_EQ(other.finish, FinishReason::stop);
  EXPECT_TRUE(Chain::holds(other.tokens));
}

TEST_P(DecoderAlone, ANanFailsItsOwnSlotAlone) {
  BatchDecoder decoder = make({.num_slots = 4, .max_beam_width = 2, .max_draft_tokens = 1});
  std::vector<float> sound(vocab_size);
  sound[9] = 1;
  std::vector<float> broken = sound, broken_second = sound;
  broken[3] = NAN;
  broken_second.insert(broken_second.end(), broken.begin(), broken.end());
  for (int32_t slot = 0; slot < 4; ++slot) {
    decoder.start(slot, {.prompt = {1}, .temperature = 0, .beam_width = slot == 2 ? 2 : 1});
  }
  decoder.step({{on_device(broken)}, {on_device(broken_second), {9}}, {on_device(broken)}, {on_device(sound)}});
  EXPECT_EQ(decoder.state(1).new_tokens, Tokens{9});
  for (int32_t slot = 0; slot < 3; ++slot) {
    EXPECT_TRUE(decoder.state(slot).finished);
    EXPECT_TRUE(refuses([&] { decoder.finalize(slot); }, "a NaN"));
    decoder.start(slot, greedy(1, 1, 1));
  }
  decoder.step(std::vector<SlotInput>(4, {on_device(sound)}));
  EXPECT_EQ(decoder.finalize(1)[0].tokens, Tokens{9});
  EXPECT_EQ(decoder.finalize(3)[0].tokens, (Tokens{9, 9}));
}

TEST_P(DecoderAlone, SlotsOutsideALaunchedStepComeAndGoAndUnseededOnesDiffer) {
  BatchDecoder decoder = make({.num_slots = 2, .max_context = 9});
  const SlotInput flat{on_device(std::vector<float>(vocab_size))};
  decoder.start(0, {.prompt = {1}});
  decoder.start(1, {.prompt = {2}});
  decoder.launch({flat});
  EXPECT_TRUE(refuses([&] { decoder.launch({flat}); }, "Wait for it"));
  EXPECT_TRUE(refuses([&] { decoder.finalize(0); }, "Wait for it"));
  EXPECT_EQ(decoder.finalize(1)[0].finish, FinishReason::cancelled);
  decoder.start(1, {.prompt = {1}});
  decoder.wait();
  for (int step = 0; step < 10; ++step) decoder.step({flat, flat});
  const GeneratedChoice first = decoder.finalize(0)[0], second = decoder.finalize(1)[0];
  EXPECT_EQ(first.finish, FinishReason::length);
  EXPECT_EQ(first.tokens.size(), 8);
  EXPECT_EQ(second.tokens.size(), 8);
  EXPECT_NE(first.tokens, second.tokens);

  decoder.start(0, {.prompt = {1}});
  decoder.launch({flat});  // and it is destroyed with that in flight
}

TEST_P(DecoderAlone, TheLastStepsStateMayBeReadWhileTheNextRuns) {
  BatchDecoder decoder = make({});
  const SlotInput flat{on_device(std::vector<float>(vocab_size))};
  const SlotState& state = decoder.state(0);
  decoder.start(0, {.prompt = {1}});
  decoder.step({flat});
  decoder.launch({flat});
  EXPECT_EQ(state.num_steps, 1);
  EXPECT_EQ(state.new_tokens, Tokens{state.choices[0].tokens.at(0)});
  decoder.wait();
  EXPECT_EQ(state.num_steps, 2);
  EXPECT_EQ(state.new_tokens, Tokens{state.choices[0].tokens.at(1)});
}

TEST_P(DecoderAlone, ARefusalNamesItsCauseAndChangesNothing) {
  BatchDecoder decoder = make({.num_slots = 3, .max_beam_width = 2, .max_draft_tokens = 2});
  const GenerationRequest request = greedy(4, 1, 1);
  decoder.start(0, request);
  decoder.start(1, {.prompt = {1}, .beam_width = 2});
  const SlotInput good{on_device(logits_after({request.prompt}))};
  const Tensor three_rows(DType::fp32, {3, vocab_size});
  const std::pair<std::function<void()>, const char*> misuses[] = {
      {[] { BatchDecoder({.vocab_size = 0}); }, "vocab_size is 0"},
      {[&] { make({.max_draft_tokens = 17}); }, "max_draft_tokens is 17"},
      {[&] { decoder.state(3); }, "the slot is 3"},
      {[&] { decoder.start(0, request); }, "Finalize that first"},
      {[&] { decoder.finalize(2); }, "no request"},
      {[&] { decoder.start(2, {.prompt = {1}, .stop_tokens = {vocab_size}}); }, "token id 500"},
      {[&] { decoder.start(2, {.prompt = {1}, .max_tokens = 0}); }, "max_tokens is 0"},
      {[&] { decoder.start(2, {.prompt = {1}, .num_choices = 2}); }, "a slot for each"},
      {[&] { decoder.start(2, {.prompt = {1}, .beam_width = 3}); }, "max_beam_width is 2"},
      {[&] { decoder.start(2, {.prompt = {1}, .draft_tokens = {1}}); }, "SlotInput"},
      {[&] { decoder.start(2, {.prompt = {1}, .adapter = "a"}); }, "adapter needs a model"},
      {[&] { decoder.step({good, good, good, good}); }, "only 3 slots"},
      {[&] { decoder.step({good, good}, {true}); }, "`active` has 1"},
      {[&] { decoder.step({good, {}}); }, "slot 1: a row has 0 logits"},
      {[&] { decoder.step({good, {Tensor(DType::int32, {vocab_size})}}); }, "are int32"},
      {[&] { decoder.step({good, {three_rows}}); }, "have 3 rows"},
      {[&] { decoder.step({good, {three_rows, {1, 2}}}); }, "cannot be combined"},
      {[&] { decoder.step({{three_rows, {1}}}); }, "have 3 rows, but need 2"},
      {[&] { decoder.step({{three_rows, {1, 2, 3}}}); }, "max_draft_tokens is 2"},
      {[&] { decoder.step({{three_rows, {1, -1}}}); }, "token id -1"},
      {[&] { decoder.step({{three_rows, {1, 2}, {0.5f}}}); }, "draft_logits has 1 values"},
  };
  for (const auto& [misuse, words] : misuses) EXPECT_TRUE(refuses(misuse, words)) << words;
  if (!stream.gpu()) {
    const Tensor elsewhere = Tensor::wrap(three_rows.data<float>(), {vocab_size}, Memory::device);
    EXPECT_TRUE(refuses([&] { decoder.step({{elsewhere}}); }, "runs on the CPU"));
  }
  EXPECT_EQ(decoder.state(0).num_steps, 0);
  decoder.step({good, good});
  expect_engines(request, decoder.finalize(0));
}

INSTANTIATE_TEST_SUITE_P(Devices, DecoderAlone, testing::Values("cpu", "cuda"), device_name);

}  // namespace
}  // namespace tessera
