// Step shapes, the memory plan, and what the runner asks of a device.
#include "runner/runner.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <map>

#include "runner/fake_gpu.h"
#include "runner/tiny_model.h"
#include "schedule/scheduler.h"

namespace tessera {
namespace {

using testing::IsSubstring;

constexpr int64_t gibibyte = int64_t{1} << 30;

TEST(StepShape, GraphsAreFewAndTheirKeySettlesTheirShape) {
  for (const StepLimits limits :
       {StepLimits{8192, 256, 64, 256}, StepLimits{100, 5, 64, 32}, StepLimits{3, 3, 64, 3}}) {
    std::map<GraphKey, int32_t> slices_by_key;
    for (int32_t tokens = 1; tokens <= std::min(max_graph_tokens, limits.max_tokens); ++tokens) {
      for (int32_t slices = 1; slices <= std::min(tokens, limits.max_slices); ++slices) {
        for (const int32_t samples : {slices - 1, slices, std::min(tokens, limits.max_samples)}) {
          const StepShape shape = graph_shape({tokens, slices, samples, tokens == slices}, limits);
          ASSERT_TRUE(tokens <= shape.num_tokens && shape.num_tokens <= std::min(tokens + 31, limits.max_tokens));
          ASSERT_TRUE(slices <= shape.num_slices && shape.num_slices <= limits.max_slices);
          ASSERT_TRUE(samples <= shape.num_samples &&
                      shape.num_samples <= std::min(shape.num_tokens, limits.max_samples));
          ASSERT_EQ(shape.single_tokens, tokens == slices);
          const GraphKey key{shape.num_tokens, shape.num_samples, shape.single_tokens};
          ASSERT_EQ(slices_by_key.try_emplace(key, shape.num_slices).first->second, shape.num_slices);
        }
      }
    }
    EXPECT_LT(slices_by_key.size(), 100);
  }
}

class MemoryPlanning : public testing::Test {
 protected:
  MemoryPlan plan() const { return plan_memory(spec, gpu, options); }

  // 32 kB of keys and values for each token.
  ModelSpec spec = read_model_spec(TinyModel({.max_context = 131072, .num_layers = 64}).folder());
  FakeGpu gpu;
  MemoryOptions options{.max_batch = 16, .max_step_tokens = 256, .page_size = 64};
};

TEST_F(MemoryPlanning, CacheTakesWhatIsLeftOfTheFractionWithSixtyFourBitSizes) {
  gpu.free_bytes = 80 * gibibyte;
  options.max_batch = 32;
  const MemoryPlan memory = plan();
  ASSERT_TRUE(memory.fits());
  EXPECT_EQ(memory.limits.max_context, 131072);
  EXPECT_EQ(memory.budget_bytes, 72 * gibibyte);
  EXPECT_EQ(memory.kv_bytes, memory.kv_tokens() * 32768);
  EXPECT_LE(memory.total_bytes(), memory.budget_bytes);
  EXPECT_GT(memory.total_bytes() + 64 * 32768, memory.budget_bytes);
  EXPECT_GT(memory.workspace_bytes, FakeGpu::scratch_of_its_own_bytes);
  EXPECT_EQ(gpu.allocated_bytes, 0);
}

TEST_F(MemoryPlanning, GpuKeepsHeadroomForGraphs) {
  gpu.free_bytes = 20 * gibibyte;
  options.memory_fraction = 1;
  EXPECT_LT(plan().total_bytes(), gpu.free_bytes - gibibyte / 2);
}

TEST_F(MemoryPlanning, DefaultContextIsTheLongestThatFits) {
  gpu.free_bytes = 3 * gibibyte;
  const MemoryPlan memory = plan();
  ASSERT_TRUE(memory.fits());
  EXPECT_LT(memory.limits.max_context, spec.max_context);
  EXPECT_GE(memory.kv_tokens(), memory.limits.max_context);
  options.max_context = memory.limits.max_context;
  EXPECT_TRUE(plan().fits());
  options.max_context = memory.limits.max_context + 1;
  EXPECT_PRED_FORMAT2(IsSubstring, "Lower --max-context", plan().shortfall);
}

TEST_F(MemoryPlanning, CpuTakesOneContextOrAModestCache) {
  gpu.is_gpu = false;
  gpu.free_bytes = 500 * gibibyte;
  EXPECT_EQ(plan().kv_tokens(), 131072);
  options.max_context = 8192;
  EXPECT_EQ(plan().kv_bytes, 2 * gibibyte);
  options.max_context = 64;
  EXPECT_EQ(plan().kv_tokens(), 16 * 64);
}

TEST_F(MemoryPlanning, KvTokensSetTheCacheAndBoundTheContext) {
  options.kv_tokens = 1000;
  EXPECT_EQ(plan().num_pages, 16);
  EXPECT_EQ(plan().limits.max_context, 1000);
  options.max_context = 1001;
  EXPECT_THROW(plan(), Error);
  options.kv_tokens = 1 << 30;
  EXPECT_PRED_FORMAT2(IsSubstring, "Lower --kv-tokens", plan().shortfall);
}

TEST_F(MemoryPlanning, ModelThatIsTooBigIsReportedWithItsSizes) {
  gpu.free_bytes = 10 * gibibyte;
  options.memory_fraction = 0.001;
  const MemoryPlan memory = plan();
  EXPECT_FALSE(memory.fits());
  EXPECT_GT(memory.weight_bytes, memory.budget_bytes);
  EXPECT_PRED_FORMAT2(IsSubstring, format_bytes(memory.weight_bytes) + " of bf16 weights", memory.shortfall);
  EXPECT_PRED_FORMAT2(IsSubstring, "Raise --memory-fraction", memory.shortfall);
  gpu.free_bytes = memory.weight_bytes;
  EXPECT_PRED_FORMAT2(IsSubstring, "a smaller model", plan().shortfall);
}

TEST_F(MemoryPlanning, LayersOfEachWindowFallInGroupsOfOneSizeWithAPlaceEach) {
  spec = read_model_spec(TinyModel({.max_context = 131072, .num_layers = 62}).folder());
  for (int layer = 0; layer < 62; ++layer) spec.layers[layer].window = layer % 6 == 5 ? 0 : 1024;
  options.kv_tokens = 8192;
  const MemoryPlan memory = plan();
  EXPECT_EQ(memory.group_windows, (std::vector{0, 1024, 1024, 1024, 1024, 1024}));
  std::map<std::pair<int32_t, int32_t>, int> layers_by_place;
  for (int layer = 0; layer < 62; ++layer) {
    const auto [group, index] = memory.layer_places[layer];
    EXPECT_EQ(memory.group_windows.at(group), spec.layers[layer].window);
    EXPECT_LT(index, memory.layers_per_group);
    EXPECT_TRUE(layers_by_place.try_emplace({group, index}, layer).second);
  }
  // Each sliding group needs 17 of its 128 pages, and leaves the rest to the full one.
  EXPECT_EQ(memory.limits.max_context, (128 + 5 * 111) * 64);
  EXPECT_EQ(memory.layout().pages_needed(memory.limits.max_context), memory.num_pages);
}

TEST_F(MemoryPlanning, WindowFreesTheContextFromTheCacheIfItFitsThere) {
  limit_attention(spec, 128);
  options.kv_tokens = 192;
  EXPECT_EQ(plan().limits.max_context, 131072);
  options.kv_tokens = 128;
  EXPECT_EQ(plan().limits.max_context, 128);
}

TEST_F(MemoryPlanning, DraftModelAndAdaptersComeOutOfTheBudget) {
  gpu.free_bytes = 20 * gibibyte;
  const ModelSpec draft = read_model_spec(TinyModel({.max_context = 4096, .num_layers = 16}).folder());
  options.draft = &draft;
  options.adapter_bytes = gibibyte;
  const MemoryPlan memory = plan();
  EXPECT_EQ(memory.draft->kv_tokens(), memory.kv_tokens());
  EXPECT_EQ(memory.draft->kv_bytes, memory.kv_bytes / 4);
  EXPECT_LE(memory.total_bytes(), memory.budget_bytes);
  EXPECT_NEAR(memory.kv_bytes, 17.0 * gibibyte * 4 / 5, gibibyte / 8.0);
}

// A scheduler and a runner on a fake GPU, or on the same device posing as a CPU.
struct Rig {
  explicit Rig(bool is_gpu, const TinyConfig& config = {}) : spec(read_model_spec(TinyModel(config).folder())) {
    device.is_gpu = is_gpu;
    memory = plan_memory(
        spec, device,
        {.max_batch = 12, .max_step_tokens = 600, .page_size = 16, .kv_tokens = 2048, .max_speculative_tokens = 12});
    weights = random_weights(spec, device, memory.dtype);
    runner.emplace(device, spec, weights, memory);
    scheduler.emplace(SchedulerOptions{memory.limits, memory.layout(), memory.num_pages});
  }

  std::vector<float> step() {
    runner->launch(scheduler->plan());
    std::vector<float> logits = runner->read_logits();
    for (const SequenceEvent& event : scheduler->commit(runner->wait())) output[event.id].push_back(event.token);
    return logits;
  }

  ModelSpec spec;
  FakeGpu device;
  MemoryPlan memory;
  Weights weights;
  std::optional<Runner> runner;
  std::optional<Scheduler> scheduler;
  std::map<SequenceId, std::vector<int32_t>> output;
};

TEST(Runner, PaddingAndGraphReplayLeaveTheLogitsAlone) {
  Rig gpu(true);
  Rig cpu(false);
  SequenceId id = 0;
  for (const int32_t size : {3, 4, 700, 1, 20, 19, 1, 1, 70, 2, 0, 0, 0}) {
    ++id;
    for (Rig* rig : {&gpu, &cpu}) {
      if (size > 0) rig->scheduler->add(id, TinyModel::prompt(size, id), {});
    }
    const std::vector<float> logits = cpu.step();
    ASSERT_FALSE(logits.empty());
    ASSERT_TRUE(gpu.step() == logits) << "step " << id;
  }
  EXPECT_EQ(gpu.output, cpu.output);
  EXPECT_GT(gpu.device.num_replays, 2);
  EXPECT_EQ(cpu.device.num_replays, 0);
}

TEST(Runner, StepMakesOneSmallUploadAndAllocatesNothingBeyondThePlan) {
  Rig rig(true);
  rig.scheduler->add(1, TinyModel::prompt(30, 1), {});
  const int64_t num_uploads = rig.device.num_uploads;
  for (int i = 0; i < 5; ++i) rig.step();
  EXPECT_EQ(rig.device.num_uploads - num_uploads, 5);
  EXPECT_LE(rig.device.last_upload_bytes, 1024);
  EXPECT_EQ(rig.device.allocated_bytes, rig.memory.total_bytes());
}

TEST(Runner, PlainStepEnqueuesNothingForEditsOrScores) {
  Rig rig(true);
  rig.scheduler->add(1, TinyModel::prompt(30, 1), {});
  const StepPlan& plan = rig.scheduler->plan();
  rig.runner->launch_forward(plan);
  const int64_t num_enqueued = rig.device.num_enqueued();
  rig.runner->launch_sampling(plan, {});
  EXPECT_EQ(rig.device.num_enqueued() - num_enqueued, 2) << "the sampling and its download";
}

TEST(Runner, EditsBeyondOneUploadAllArrive) {
  constexpr int32_t vocab_size = 30000;
  Rig rig(true, {.vocab_size = vocab_size});
  Rig plain(true, {.vocab_size = vocab_size});
  RowEdits edits;
  for (int32_t row = 0; row < 4; ++row) {
    for (Rig* each : {&rig, &plain}) each->scheduler->add(row, TinyModel::prompt(3, row), {});
    edits.rows.push_back({.row = row, .first_word = 2 * vocab_size * row, .num_biases = vocab_size});
    for (int32_t id = 0; id < vocab_size; ++id) {
      edits.words.insert(edits.words.end(), {id, std::bit_cast<int32_t>(static_cast<float>(row * vocab_size + id))});
    }
  }
  std::vector<float> expected = plain.step();
  for (size_t i = 0; i < expected.size(); ++i) expected[i] += static_cast<float>(i);

  const StepPlan& plan = rig.scheduler->plan();
  rig.runner->launch_forward(plan);
  const int64_t num_uploads = rig.device.num_uploads;
  rig.runner->launch_sampling(plan, edits);
  EXPECT_GT(rig.device.num_uploads - num_uploads, 1);
  EXPECT_TRUE(rig.runner->read_logits() == expected);
  EXPECT_EQ(rig.device.allocated_bytes, rig.memory.total_bytes());
}

// Against the logits of a step that ends where the score is taken. The prompt needs three slices of logits.
TEST(Runner, ScoresAreTheLogSoftmaxOfTheLogitsBeforeEachToken) {
  std::vector<int32_t> tokens = TinyModel::prompt(30, 1);
  Rig rig(true);
  rig.scheduler->add(1, TinyModel::prompt(5, 2), {});
  rig.scheduler->add(2, tokens, {.sampling = {.temperature = 1}, .num_top = 0, .num_prompt_top = 0});
  rig.runner->launch(rig.scheduler->plan());
  const SequenceEvent event = rig.scheduler->commit(rig.runner->wait()).at(1);
  std::vector<TokenScores> scores = event.prompt->scores;
  scores.push_back(event.scores.value());
  tokens.push_back(event.token);
  ASSERT_EQ(scores.size(), 30);

  Rig plain(false);
  for (int32_t size = 1; size <= 30; ++size) {
    plain.scheduler->add(size, TinyModel::prompt(size, 1), {.max_tokens = 1});
    const std::vector<float> logits = plain.step();
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    EXPECT_NEAR(scores[size - 1].logprob, logits[tokens[size]] - std::log(total), 1e-5) << "token " << size;
  }
}

TEST(Runner, ForkReadsItsCopiedPageInEveryLayer) {
  Rig rig(true);
  rig.scheduler->add(1, TinyModel::prompt(21, 1), {});
  rig.step();
  rig.scheduler->fork(1, 2, {});
  const std::vector<float> both = rig.step();

  Rig alone(true);
  alone.scheduler->add(1, TinyModel::prompt(21, 1), {});
  alone.step();
  std::vector<float> expected = alone.step();
  ASSERT_EQ(both.size(), 2 * expected.size());
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), both.begin()));
  EXPECT_TRUE(std::equal(expected.rbegin(), expected.rend(), both.rbegin()));
}

TEST(Runner, StepsThatCheckDraftsReplayAGraph) {
  Rig rig(true);
  rig.scheduler->add(1, TinyModel::prompt(30, 1), {});
  rig.step();
  for (const int32_t count : {4, 4, 1}) {
    rig.scheduler->propose(1, TinyModel::prompt(count, 2));
    EXPECT_EQ(rig.step().size(), (count + 1) * TinyModel::vocab_size);
  }
  EXPECT_EQ(rig.device.num_replays, 2);
}

TEST(Runner, FourOutstandingStepsKeepTheirOwnInputsAndResults) {
  Rig ahead(true);
  Rig in_step(true);
  for (Rig* rig : {&ahead, &in_step}) {
    rig->scheduler->add(1, TinyModel::prompt(14, 1), {.sampling = {.temperature = 1}});
  }
  for (int i = 0; i < Runner::max_outstanding; ++i) ahead.runner->launch(ahead.scheduler->plan());
  for (int i = 0; i < Runner::max_outstanding; ++i) {
    in_step.step();
    EXPECT_EQ(ahead.runner->wait().tokens, std::vector{in_step.output[1].back()});
  }
}

}  // namespace
}  // namespace tessera
