// The arguments of the operations that edit, sample and score logits. Every pointer is to the back end's memory.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "base/token_scores.h"
#include "ops/batch.h"

namespace tessera {

// logits[row][token] += amount, for each delta. No two name the same logit.
struct AddToLogits {
  Matrix logits;  // fp32
  const LogitDelta* deltas = nullptr;
  int32_t num_deltas = 0;
};

// The lowest finite float, so that `sample` can still tell a ban from a model's overflow. It has no probability at any
// temperature up to max_temperature, unless its whole row is banned.
inline constexpr float banned_logit = -0x1.fffffep127f;
inline constexpr float max_temperature = 1e30f;

// Mask i applies to row rows[i], and no two to the same. Each finite logit whose bit (id % 32 of word id / 32) is clear
// becomes banned_logit. A NaN or an infinity stays as it is.
struct MaskLogits {
  Matrix logits;                    // fp32
  const int32_t* rows = nullptr;    // [num_masks]
  const uint32_t* masks = nullptr;  // [num_masks][ceil(logits.num_columns / 32)]
  int32_t num_masks = 0;
};

// For each sample that is not padding: divides the logits by the temperature, keeps the top_k largest, then the
// fewest largest of those whose probability reaches top_p (ties at either boundary are all kept), and takes the first
// id at which the running probability passes random_unit(seed, choice, position of the new token). The token and its
// position go to the slice's row. Non-finite logits report `non_finite_token` and put token 0 in the row.
struct Sample {
  Matrix logits;  // fp32, a row for each sample; ids from num_columns on are never chosen
  Batch batch;
  int32_t* out = nullptr;  // [num_samples]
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
};

// The part of a back end that turns logits into tokens.
class Sampling {
 public:
  virtual ~Sampling() = default;

  virtual void add_to_logits(const AddToLogits& op) = 0;
  virtual void mask_logits(const MaskLogits& op) = 0;
  virtual void sample(const Sample& op) = 0;
  virtual void score(const Score& op) = 0;
};

}  // namespace tessera
