// All that passes between the scheduler and the runner: pointer-free data, which could be sent to another rank.
#pragma once

#include <cstdint>
#include <vector>

#include "base/token_scores.h"
#include "ops/batch.h"

namespace tessera {

struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// The prompt tokens whose log-probabilities a step computes. Each list has an entry for each.
struct PromptScoring {
  std::vector<int32_t> from;  // index into the step's tokens of the token before it
  std::vector<int32_t> tokens;
  std::vector<int32_t> num_top;
};

// One step, without padding. Steps run in the order in which they were planned.
struct StepPlan {
  std::vector<PageCopy> copies;  // made before the forward pass
  std::vector<Slice> slices;
  std::vector<SampleRow> samples;
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;
  std::vector<int32_t> num_top;  // for each sample, as Score takes it; empty if none is scored
  PromptScoring prompt_scoring;

  bool empty() const { return slices.empty(); }
};

// What is done to a step's logits before it samples. A row is an index into the plan's samples.
struct LogitEdits {
  std::vector<LogitDelta> deltas;
  std::vector<int32_t> masked_rows;
  std::vector<uint32_t> masks;  // one for each of those, with a bit for each id of the model
};

struct StepResult {
  std::vector<int32_t> tokens;      // one for each of the plan's samples; may be `non_finite_token`
  std::vector<TokenScores> scores;  // one for each of its `num_top`
  std::vector<TokenScores> prompt_scores;
};

}  // namespace tessera
