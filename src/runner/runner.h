// Executes step plans on a back end. It owns the workspace and the KV pages, and allocates nothing after it is made.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runner/edit_uploader.h"
#include "runner/memory_plan.h"
#include "runner/step_memory.h"
#include "runner/step_runner.h"

namespace tessera {

struct RunnerOptions {
  std::optional<int32_t> num_token_ids;  // ids from here on are never sampled
  bool graphs = true;                    // small steps are padded alike with and without
  const Adapters* adapters = nullptr;    // optional; they must outlive the runner
  Collectives* collectives = nullptr;    // for a shard; likewise
};

// In a pipeline, only the last stage samples, and the results of the others are empty.
class Runner final : public StepRunner {
 public:
  static constexpr int max_outstanding = 4;
  static_assert(max_outstanding < Backend::num_markers);

  // Configures the back end for a plan that fits. The first three arguments must outlive the runner.
  Runner(Backend& backend, const ModelSpec& spec, const Weights& weights, const MemoryPlan& memory,
         const RunnerOptions& options = {});

  void launch(const StepPlan& plan) override;
  void launch_forward(const StepPlan& plan) override;
  void launch_sampling(const StepPlan& plan, const RowEdits& edits,
                       std::span<const Judgement> judgements = {}) override;
  StepResult wait() override;
  // Ids from here on are never sampled, or listed as alternatives.
  int32_t num_token_ids() const { return num_token_ids_; }
  int num_outstanding() const override { return static_cast<int>(num_launched_ - num_finished_); }

  // The logits of the step launched last, [its samples, vocab_size], unless it scored a prompt. Blocks; for tests
  // and tools.
  std::vector<float> read_logits();

 private:
  // Host memory for one outstanding step.
  struct Staging {
    Buffer inputs;
    Buffer sampled;
    Buffer scores;
    Buffer candidates;
    int32_t num_candidates = 0;
    StepResult raw;           // its logits alone
    int32_t num_samples = 0;  // without padding
    ListSizes sizes;
  };

  static constexpr int edit_marker = max_outstanding;

  int next_slot() const { return static_cast<int>(num_launched_ % max_outstanding); }
  void upload(const StepPlan& plan, const StepShape& shape, Staging& staging);
  void sample(const StepPlan& plan, const RowEdits& edits, std::span<const Judgement> judgements);
  void upload_judgements(const StepPlan& plan, std::span<const Judgement> judgements);
  void score_samples(const StepPlan& plan, const RowEdits& edits);
  void score_prompts(const StepPlan& plan, Staging& staging);
  std::vector<float> download_logits(int32_t row);

  Backend& backend_;
  const ModelSpec& spec_;
  const Weights& weights_;
  MemoryPlan memory_;
  RunnerOptions options_;
  int32_t num_token_ids_;

  Buffer workspace_;
  StepMemory step_;
  Buffer kv_memory_;
  std::vector<KvLayer> cache_;
  std::array<Staging, max_outstanding> staging_;  // step n uses staging block and marker n % max_outstanding
  std::optional<EditUploader> editor_;
  StepInputs inputs_;  // of the newest step, on the device
  Batch batch_;
  LastMlp last_mlp_ = LastMlp::all_tokens;
  int64_t num_launched_ = 0;
  int64_t num_finished_ = 0;
};

}  // namespace tessera
