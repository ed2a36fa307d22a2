// The shape of a model, as its config.json gives it.
#pragma once

#include <cstdint>
#include <string>

#include "tessera/dtype.h"
#include "tessera/heads.h"

namespace tessera {

struct Experts {
  int32_t count = 0;  // 0 in a dense model
  int32_t num_chosen = 0;
  int32_t mlp_width = 0;
  bool renormalize = false;
};

struct ModelConfig {
  std::string family;                // config.json's model_type
  DType stored_dtype = DType::fp32;  // as config.json declares it, but bf16 where fp16 would overflow
  int32_t vocab_size = 0;
  int32_t max_context = 0;  // the model's own; an engine may hold less
  int32_t num_layers = 0;
  int32_t width = 0;  // of the residual
  int32_t mlp_width = 0;
  Heads heads;
  Experts experts;
  // GLM's two positions a token. All of a prompt's tokens but the last see each other, so it runs in one step and
  // shares no pages with other prompts.
  bool two_positions = false;
};

// Reads the config.json of a folder or a Hugging Face id, and no weights. Throws an Error that names any setting that
// is wrong or not supported.
ModelConfig read_model_config(const std::string& model);

}  // namespace tessera
