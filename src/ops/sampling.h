// The arguments of the operations that edit, sample and score logits. Every pointer is to the back end's memory.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "base/random.h"
#include "ops/batch.h"
#include "tessera/tokens.h"

namespace tessera {

// The lowest finite float, so that `sample` can still tell a ban from a model's overflow. It has no probability at any
// temperature up to max_temperature, unless its whole row is banned.
inline constexpr float banned_logit = -0x1.fffffep127f;
inline constexpr float max_temperature = 1e30f;

// Applies each RowEdit; no two name the same row. A ban gives banned_logit. A finite logit stays finite, at worst the
// largest or lowest float, and one that is not finite stays so.
struct EditLogits {
  Matrix logits;  // fp32
  const RowEdit* edits = nullptr;
  int32_t num_edits = 0;
  const int32_t* words = nullptr;
  SampleRow* samples = nullptr;  // the batch's
};

// What an edit that computes `result` from `logit` leaves in its place.
TESSERA_HOST_DEVICE constexpr float edited(float logit, float result) {
  if (!(logit >= banned_logit && logit <= -banned_logit)) return logit;
  if (result < banned_logit) return banned_logit;
  return result > -banned_logit ? -banned_logit : result;
}

TESSERA_HOST_DEVICE constexpr float penalized(float logit, float repetition_penalty) {
  return edited(logit, logit < 0 ? logit * repetition_penalty : logit / repetition_penalty);
}

// For each sample that is not padding: divides the logits by the temperature, keeps the top_k largest, then the
// fewest largest of those whose probability reaches top_p (ties at either boundary are all kept), then those with at
// least min_p times the largest probability, and takes the first id at which the running probability passes
// random_unit(seed, choice, position of the new token). The token and its position go to the slice's row. Non-finite
// logits report `non_finite_token` and put token 0 in the row.
//
// With a draft d and a temperature, let P be that distribution and Q the one that the same options make of the draft's
// logits. The token is d if P[d] > 0 and P[d] / Q[d] reaches the threshold, and otherwise is drawn from max(P - Q, 0),
// where d has no share. If Q[d] is 0, the draft did not come from Q, and the row draws as usual.
struct Sample {
  Matrix logits;  // fp32, a row for each sample; ids from num_columns on are never chosen
  Batch batch;
  int32_t* out = nullptr;  // [num_samples]
  Matrix draft_logits;     // fp32, finite and at least as wide as `logits`; only if a sample has a draft
};

// A guesser may have drawn its drafts with the request's own seed, so judging them takes other random numbers.
TESSERA_HOST_DEVICE constexpr float acceptance_unit(const SampleRow& row, int32_t position) {
  return row.draft_threshold >= 0 ? row.draft_threshold : random_unit(scramble(row.seed), ~row.choice, position);
}

TESSERA_HOST_DEVICE constexpr float replacement_unit(const SampleRow& row, int32_t position) {
  return random_unit(scramble(row.seed), ~row.choice, ~position);
}

// Lists of candidates, end to end: row i has those from offsets[i] to offsets[i + 1]. That is none if the row is no
// beam's, and never more than max_row_candidates or the ids that may be chosen.
struct CandidateLists {
  const int32_t* offsets = nullptr;  // [rows of logits + 1]
  Candidate* candidates = nullptr;
};

// Fills each row's list with its largest logits: largest first, ties to the lower id. If the row holds a NaN or an
// infinity, every token of its list is `non_finite_token`.
struct FindCandidates {
  Matrix logits;  // fp32; ids from num_columns on are never chosen
  CandidateLists out;
};

// For each row i whose num_top[i] is not `unscored`, out[i] gets the log-softmax of tokens[i] and of the
// min(num_top[i], num_candidates) largest logits among the first num_candidates. The softmax is over every column. If
// the token is negative or the row holds a NaN or an infinity, `logprob` is NaN and `num_top` is 0. The rest of `out`
// is left as it was. A row's result does not depend on the other rows.
struct Score {
  Matrix logits;  // fp32
  int32_t num_candidates = 0;
  const int32_t* tokens = nullptr;   // [logits.num_rows]; may be what `sample` has just written
  const int32_t* num_top = nullptr;  // [logits.num_rows], each at most max_top_logprobs
  TokenScores* out = nullptr;        // [logits.num_rows]
  CandidateLists beams;              // optional: the candidates of each row that is scored get their `logprob`
};

// The part of a back end that turns logits into tokens.
class Sampling {
 public:
  virtual ~Sampling() = default;

  virtual void edit_logits(const EditLogits& op) = 0;
  virtual void find_candidates(const FindCandidates& op) = 0;
  virtual void sample(const Sample& op) = 0;
  virtual void score(const Score& op) = 0;
};

}  // namespace tessera
