// One request's beam search: which candidates go on, which become hypotheses, and when it ends. It follows
// transformers' `generate`, and knows nothing of pages or devices.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/sample_row.h"
#include "tessera/tokens.h"

namespace tessera {

inline constexpr int32_t max_beam_width = 64;

struct BeamOptions {
  int32_t width = 2;
  int32_t max_tokens = 1;  // at least 1, and within the context
  float length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::heuristic;
  float diversity = 0;     // not negative
  int32_t min_tokens = 0;  // no stop sequence counts before this many
  std::vector<int32_t> stop_tokens;
  std::vector<std::vector<int32_t>> stop_sequences;
};

// How many candidates each beam must offer: enough to fill the width if all that could end it come first. More would
// change nothing. A request for which this exceeds max_row_candidates must be refused.
int64_t candidates_per_beam(const BeamOptions& options);

// What a step found for one running beam.
struct BeamRow {
  std::span<const Candidate> candidates;  // best first; their scores are edited log-probabilities, and finite
  const TokenScores* scores = nullptr;    // if log-probabilities are wanted; only its alternatives are read
};

// A running beam of the next step.
struct Continuation {
  int32_t parent = 0;  // index among the running beams of this one
  int32_t token = 0;
};

struct Hypothesis {
  std::vector<int32_t> tokens;      // generated, a stop token included
  std::vector<TokenScores> scores;  // one for each token if the rows had them, else none
  float sum = 0;                    // of the tokens' edited log-probabilities
  float score = 0;                  // sum / length ^ length_penalty
  FinishReason finish = FinishReason::none;
};

class BeamSearch {
 public:
  // At first one beam runs: the prompt.
  explicit BeamSearch(BeamOptions options);

  // Takes a row for each running beam, and returns the next beams: at most the width, and none once the search is over.
  // Banned candidates are passed over, unless there would be no hypothesis at all.
  std::vector<Continuation> advance(std::span<const BeamRow> rows);
  // Ends a search that has advanced and is not over. Its running beams become hypotheses, as cancelled.
  void cut_short();

  // The best so far, best first. When the search is over they are as many as the width, unless bans left fewer.
  std::vector<Hypothesis> hypotheses() const;

 private:
  // A token of the tree of all beams.
  struct Node {
    int32_t parent = -1;
    int32_t token = 0;
  };

  struct Path {
    int32_t node = -1;  // of its last token
    float sum = 0;
    float score = 0;  // once it has ended
    FinishReason finish = FinishReason::none;
  };

  FinishReason finish_after(int32_t node, int32_t token) const;
  Path extend(const Path& path, const Candidate& candidate, const TokenScores* scores);
  void keep(Path path, FinishReason finish);
  float normalized(float sum, int32_t length) const;
  bool can_improve() const;

  BeamOptions options_;
  int32_t length_ = 0;  // of every running beam
  std::vector<Node> nodes_;
  std::vector<TokenScores> node_scores_;
  std::vector<Path> running_;
  std::vector<Path> finished_;  // best first
};

}  // namespace tessera
