// Refuses a request before it is scheduled, so that a bad one cannot harm another.
#pragma once

#include "engine/engine.h"

namespace tessera {

// What one engine allows one request.
struct RequestLimits {
  int32_t vocab_size = 0;
  int32_t num_token_ids = 0;       // that may be sampled
  int32_t num_virtual_tokens = 0;  // of the request's adapter or prompt table
  int32_t max_context = 0;
  int32_t model_context = 0;
  std::optional<int32_t> max_prompt_tokens;  // set if the model has two positions: its prompts fit a step
  int32_t max_beam_width = 0;
};

// The rows of a request's `prompt_table`. Throws an Error unless they are whole, and fit the engine.
int32_t count_table_tokens(const std::vector<float>& table, int32_t width, int32_t max_virtual_tokens);

void check_count(std::string_view field, int32_t value, int32_t least, int32_t most);

// How many virtual tokens go in front of the prompt: all of the adapter's, unless the prompt places them itself.
int32_t num_prepended(const GenerationRequest& request, const RequestLimits& limits);

// The most tokens that a choice can generate.
int32_t max_new_tokens(const GenerationRequest& request, const RequestLimits& limits);

BeamOptions beam_options(const GenerationRequest& request, const RequestLimits& limits);

// Throws an Error that names the field at fault.
void check_request(const GenerationRequest& request, const RequestLimits& limits);

}  // namespace tessera
