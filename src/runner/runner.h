// Executes step plans on a back end. It owns the workspace and the KV pages, and allocates nothing after it is made.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "runner/memory_plan.h"
#include "runner/step_memory.h"
#include "schedule/step.h"

namespace tessera {

struct RunnerOptions {
  std::optional<int32_t> num_token_ids;  // ids from here on are never sampled
  bool graphs = true;                    // small steps are padded alike with and without
};

class Runner {
 public:
  static constexpr int max_outstanding = 4;
  static_assert(max_outstanding <= Backend::num_markers);

  // Configures the back end for a plan that fits. The first three arguments must outlive the runner.
  Runner(Backend& backend, const ModelSpec& spec, const Weights& weights, const MemoryPlan& memory,
         const RunnerOptions& options = {});

  // Enqueues a step that is not empty and keeps to the memory plan's limits. Rows are below `limits.max_slices`.
  void launch(const StepPlan& plan);
  // Blocks until the oldest outstanding step is done.
  StepResult wait();
  int num_outstanding() const { return static_cast<int>(num_launched_ - num_finished_); }

  // The logits of the step launched last, [its samples, vocab_size]. Blocks; for tests and tools.
  std::vector<float> read_logits();

 private:
  // Host memory for one outstanding step.
  struct Staging {
    Buffer inputs;
    Buffer sampled;
    int32_t num_samples = 0;  // without padding
  };

  Batch upload(const StepPlan& plan, const StepShape& shape, Staging& staging);
  void copy_page(const PageCopy& copy);

  Backend& backend_;
  const ModelSpec& spec_;
  const Weights& weights_;
  MemoryPlan memory_;
  RunnerOptions options_;

  Buffer workspace_;
  StepMemory step_;
  Buffer kv_memory_;
  std::vector<KvLayer> cache_;
  std::array<Staging, max_outstanding> staging_;  // step n uses staging block and marker n % max_outstanding
  int64_t num_launched_ = 0;
  int64_t num_finished_ = 0;
};

}  // namespace tessera
