// Holds `rope_store` and `attention` to float64. A page's layout is the back end's own, so stored keys and values are
// seen only through attention.
#pragma once

#include "ops/harness.h"

namespace tessera::conformance {

struct Lengths {
  int cached = 0;  // stored by an earlier step
  int fresh = 1;
  int prefix = 0;  // Slice::prefix_keys
};

struct AttentionCase {
  Heads heads;
  std::vector<Lengths> sequences;
  int page_size = 64;
  bool single_tokens = false;
  int padding = 0;  // tokens, and as many slices
  int rotated = 0;  // elements of a head
  int pair_distance = 0;
  bool normalize = false;
  float query_deviation = 2;  // about that of the scores: a few keys stand out even in a long context
  float query_gain = 1;       // multiplies the queries, and divides the scale
  float value_deviation = 1;
  int32_t skipped_pages = 0;  // at the start of the cache, never touched
  std::optional<DType> kv_dtype;
  int window = 0;  // with one, the layer uses the second of two page groups
  float soft_cap = 0;
  bool slopes = false;
  CopySpec copy;
  bool deterministic = false;  // the first sequence, with nothing cached, must give the same bits alone in pieces
};

// An earlier step fills the cache, then the step under test adds to it and attends.
void check_attention(Device& device, const AttentionCase& scenario);

// Decoding must be right with and without the promise of single tokens.
void check_decode(Device& device, AttentionCase scenario);

}  // namespace tessera::conformance
