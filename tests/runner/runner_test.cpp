// Step shapes, the memory plan, and what the runner asks of a device.
#include "runner/runner.h"

#include <gtest/gtest.h>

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
  for (const StepLimits limits : {StepLimits{8192, 256, 64}, StepLimits{100, 5, 64}, StepLimits{3, 3, 64}}) {
    std::map<GraphKey, int32_t> slices_by_key;
    for (int32_t tokens = 1; tokens <= std::min(max_graph_tokens, limits.max_tokens); ++tokens) {
      for (int32_t slices = 1; slices <= std::min(tokens, limits.max_slices); ++slices) {
        for (const int32_t samples : {slices - 1, slices}) {
          const StepShape shape = graph_shape({tokens, slices, samples, tokens == slices}, limits);
          ASSERT_TRUE(tokens <= shape.num_tokens && shape.num_tokens <= std::min(tokens + 31, limits.max_tokens));
          ASSERT_TRUE(slices <= shape.num_slices && shape.num_slices <= limits.max_slices);
          ASSERT_TRUE(samples <= shape.num_samples && shape.num_samples <= shape.num_slices);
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

  // 64 kB of keys and values for each token.
  ModelSpec spec = read_model_spec(TinyModel({.max_context = 131072, .num_layers = 64}).folder());
  FakeGpu gpu;
  MemoryOptions options{.max_batch = 16, .max_step_tokens = 256, .page_size = 64};
};

TEST_F(MemoryPlanning, CacheTakesWhatIsLeftOfTheFractionWithSixtyFourBitSizes) {
  gpu.free_bytes = 80 * gibibyte;
  const MemoryPlan memory = plan();
  ASSERT_TRUE(memory.fits());
  EXPECT_EQ(memory.limits.max_context, 131072);
  EXPECT_EQ(memory.budget_bytes, 72 * gibibyte);
  EXPECT_EQ(memory.kv_bytes, memory.kv_tokens() * 65536);
  EXPECT_LE(memory.total_bytes(), memory.budget_bytes);
  EXPECT_GT(memory.total_bytes() + 64 * 65536, memory.budget_bytes);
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

// A scheduler and a runner on a fake GPU, or on the same device posing as a CPU.
struct Rig {
  explicit Rig(bool is_gpu, const TinyConfig& config = {}) : spec(read_model_spec(TinyModel(config).folder())) {
    device.is_gpu = is_gpu;
    memory = plan_memory(spec, device, {.max_batch = 12, .max_step_tokens = 600, .page_size = 16, .kv_tokens = 2048});
    weights = random_weights(spec, device, memory.dtype);
    runner.emplace(device, spec, weights, memory);
    scheduler.emplace(SchedulerOptions{memory.limits, memory.page_size, memory.num_pages});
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
  Rig rig(true, {.vocab_size = 30000});
  rig.scheduler->add(1, TinyModel::prompt(3, 1), {});
  const StepPlan& plan = rig.scheduler->plan();
  Rig plain(true, {.vocab_size = 30000});
  plain.scheduler->add(1, TinyModel::prompt(3, 1), {});
  std::vector<float> expected = plain.step();

  LogitEdits edits{.masked_rows = {0}, .masks = std::vector<uint32_t>(ceil_div(30000, 32), ~1u)};
  for (int32_t id = 0; id < 30000; ++id) {
    edits.deltas.push_back({.token = id, .amount = static_cast<float>(id)});
    expected[id] = id % 32 == 0 ? banned_logit : expected[id] + static_cast<float>(id);
  }
  ASSERT_GT(std::ssize(edits.deltas), max_deltas_at_once(rig.memory.limits));
  rig.runner->launch_forward(plan);
  rig.runner->launch_sampling(plan, edits);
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
  std::vector<TokenScores> scores = *event.prompt_scores;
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
