// The arguments of each fused operation. Every pointer is to the back end's memory. Matrices hold the back end's
// activation type unless a comment says otherwise, with one row for each of the batch's tokens.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "base/token_scores.h"
#include "ops/batch.h"

namespace tessera {

// A [num_outputs, num_inputs] matrix, packed as its back end likes. Embedding tables are weights too, so a tied head
// is stored once.
struct Weight {
  void* data = nullptr;
  DType dtype = DType::bf16;
  int32_t num_outputs = 0;
  int32_t num_inputs = 0;
  bool gated = false;  // the first half of the outputs are gates for the second half
};

struct Heads {
  int32_t num_query = 0;
  int32_t num_kv = 0;
  int32_t size = 0;
};

// One layer's keys and values: [num_pages][key, value][kv head][page_size][head size]. Only `rope_store` and
// `attention` look inside a page, so a back end may order it otherwise. Slots never written may hold anything.
struct KvLayer {
  void* data = nullptr;
  DType dtype = DType::bf16;
  int32_t num_pages = 0;
};

constexpr int64_t kv_page_bytes(Heads heads, int32_t page_size, DType dtype) {
  return int64_t{2} * heads.num_kv * page_size * heads.size * size_of(dtype);
}

// residual[t] = table[token t], plus position_table[position t] if that has data.
struct Embed {
  Weight table;
  Weight position_table;
  Batch batch;
  Matrix residual;  // fp32
};

enum class NormKind : uint8_t { rms, layer };

struct Norm {
  NormKind kind = NormKind::rms;
  const float* gain = nullptr;
  const float* bias = nullptr;  // optional
  float epsilon = 0;
};

// residual += delta, then out = norm(residual). With `gather`, out[i] = norm((residual + delta)[gather[i]]) for each
// row of out, and the residual is left as it was.
struct AddNorm {
  Matrix residual;  // fp32
  Matrix delta;     // optional
  Norm norm;
  const int32_t* gather = nullptr;
  Matrix out;
};

enum class Activation : uint8_t { none, silu, gelu_tanh, gelu_erf };

// out = activation(in * weight^T + bias). With a gated weight, out = activation(first half) * second half.
struct Linear {
  Matrix in;
  Weight weight;
  const float* bias = nullptr;  // [num_outputs], optional
  Activation activation = Activation::none;
  Matrix out;  // may be fp32, for logits
};

// out[t] = cos(position t * frequencies) followed by the sines. The product is rounded to fp32, as transformers does.
struct RopeAngles {
  const float* frequencies = nullptr;  // [out.num_columns / 2]
  Batch batch;
  Matrix out;  // fp32, head size wide
};

// RMS-normalises each query and key head if it has a gain, and rotates it if there are angles, pairing element i with
// i + size / 2. Queries are updated in place; keys and values go to their slots.
struct RopeStore {
  Matrix qkv;  // all query heads, then all key heads, then all value heads
  Heads heads;
  Matrix angles;    // from `rope_angles`, optional
  Norm query_norm;  // gain: [head size], optional
  Norm key_norm;
  KvLayer cache;
  Batch batch;
};

// Causal attention of each slice's queries over its pages, which already hold the slice's own keys and values.
// Padding rows of `out` may be left as they were.
struct Attention {
  Matrix qkv;
  Heads heads;
  float scale = 1;
  KvLayer cache;
  Batch batch;
  Matrix out;
};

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

}  // namespace tessera
