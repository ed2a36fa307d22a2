// A model's parameters in a back end's memory, as the forward pass reads them.
#pragma once

#include <cstdint>
#include <vector>

#include "model/spec.h"
#include "ops/backend.h"

namespace tessera {

struct Projection {
  Weight weight;
  const float* bias = nullptr;     // optional
  float input_scale = 0;           // of every token's InputCodes; 0 gives each token its own
  int32_t* input_order = nullptr;  // as in Linear; present if the format is `ordered`
};

// A norm without a gain is left out.
struct LayerWeights : PerSite<Projection> {
  Norm attention_norm;
  Norm query_norm;  // optional, with key_norm
  Norm key_norm;
  Norm attention_out_norm;  // optional, with mlp_out_norm
  Norm mlp_norm;            // attention_norm, if they are shared
  Norm mlp_out_norm;
  Weight router;  // with experts
  // Of an fp8 cache.
  float key_scale = 1;
  float value_scale = 1;
};

struct RopeTable {
  const float* frequencies = nullptr;
  const float* long_frequencies = nullptr;
};

struct Weights {
  Buffer memory;  // holds all the rest
  Weight token_table;
  Weight position_table;  // optional, as are the next three
  RopeTable rope;
  RopeTable local_rope;
  const float* slopes = nullptr;
  Matrix zero_row;  // fp32; what a rank embeds for the tokens of the others in its stage
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Weight head;                       // the token table, if tied
  const float* head_bias = nullptr;  // optional
  float logit_cap = 0;
  bool has_kv_scales = false;  // the layers' key and value scales come from the checkpoint
};

}  // namespace tessera
