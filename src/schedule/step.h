// All that passes between the scheduler and the runner: pointer-free data, which could be sent to another rank.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/batch.h"
#include "tessera/tokens.h"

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
  std::vector<int32_t> wanted_logits;  // not one for each: the indices of those whose raw logits come back, in order
};

// One step, without padding. Steps run in the order in which they were planned.
struct StepPlan {
  std::vector<PageCopy> copies;  // made before the forward pass
  std::vector<Slice> slices;
  std::vector<SampleRow> samples;
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;
  std::vector<int32_t> num_top;            // for each sample, as Score takes it; empty if none is scored
  std::vector<int32_t> candidate_offsets;  // as CandidateLists takes them; empty if no sample is a beam's
  std::vector<int32_t> wanted_logits;      // the samples whose raw logits come back, in order
  PromptScoring prompt_scoring;

  bool empty() const { return slices.empty(); }
};

// The most drafts that one step checks for a sequence.
inline constexpr int32_t max_draft_tokens = 16;

// Has a sample judge a draft by its guesser's logits, where it would draw.
struct Judgement {
  int32_t row = 0;  // index into the plan's samples
  int32_t draft = 0;
  float threshold = -1;       // as in SampleRow
  std::vector<float> logits;  // one for each id of the model
};

// The sample that makes a judgement, whose logits are in `draft_row` of Sample::draft_logits.
inline SampleRow judging(SampleRow sample, const Judgement& judgement, int32_t draft_row) {
  sample.draft = judgement.draft;
  sample.draft_row = draft_row;
  sample.draft_threshold = judgement.threshold;
  return sample;
}

// In one step: enough for any one sequence.
inline constexpr int32_t max_judgements = max_draft_tokens + 1;

struct StepResult {
  std::vector<int32_t> tokens;      // one for each of the plan's samples; may be `non_finite_token`
  std::vector<TokenScores> scores;  // one for each of its `num_top`
  std::vector<TokenScores> prompt_scores;
  std::vector<Candidate> candidates;
  std::vector<std::vector<float>> logits;  // a row for each of its `wanted_logits`
  std::vector<std::vector<float>> prompt_logits;
};

}  // namespace tessera
