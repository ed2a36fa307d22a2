// Executes step plans on logits that the caller brings: a Runner without the forward pass.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/stream_driver.h"
#include "runner/edit_uploader.h"
#include "runner/step_memory.h"

namespace tessera {

struct LogitsLimits {
  int32_t vocab_size = 0;
  int32_t max_slices = 0;
  int32_t max_samples = 0;
  int32_t max_judgements = 0;
};

// One step at a time. It allocates nothing after it is made.
class LogitsRunner {
 public:
  LogitsRunner(const Stream& stream, int32_t cpu_threads, const LogitsLimits& limits);

  // `rows` has an entry for each of the plan's samples, in memory that the stream's device reads.
  StreamEvent launch(const StepPlan& plan, std::span<const LogitRow> rows, const RowEdits& edits,
                     std::span<const Judgement> judgements);
  StepResult wait();

 private:
  // What travels between the host and the device. Each has these pieces.
  struct Exchange {
    LogitRow* rows = nullptr;
    std::byte* inputs = nullptr;
    int32_t* sampled = nullptr;
    TokenScores* scores = nullptr;
    Candidate* candidates = nullptr;
  };

  Exchange carve_exchange(Workspace& workspace) const;
  void carve_device(Workspace& workspace);
  StepInputs upload(const StepPlan& plan, std::span<const Judgement> judgements);

  template <class T>
  void download(T* to, const T* from, int64_t count) {
    backend_->download(to, from, count * int64_t{sizeof(T)});
  }

  Stream stream_;
  std::unique_ptr<Backend> backend_;
  LogitsLimits limits_;
  Buffer host_memory_;
  Buffer device_memory_;
  Exchange host_;
  Exchange device_;
  Matrix logits_;
  Matrix draft_logits_;
  RowState* row_states_ = nullptr;
  std::byte* edits_ = nullptr;
  std::optional<EditUploader> editor_;

  // Of the launched step.
  int32_t num_samples_ = 0;
  int32_t num_scores_ = 0;
  int32_t num_candidates_ = 0;
  StreamEvent done_;
};

}  // namespace tessera
