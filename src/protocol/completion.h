// What a request has produced so far. Every text and list in it only ever grows.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/tokens.h"
#include "text/reply.h"

namespace tessera::protocol {

struct TokenReport {
  int32_t id = 0;
  std::optional<float> logprob;  // a prompt's first token has none
  std::vector<ScoredToken> top;  // likeliest first
  size_t text_offset = 0;        // the characters that the tokens before it make
};

struct Choice {
  std::vector<int32_t> token_ids;  // with the end token, or the token that completed a stop string
  Reply reply;                     // with neither
  std::vector<TokenReport> logprobs;
  std::vector<TokenReport> prompt_logprobs;
  std::vector<float> logits;                                // if asked for: [token_ids][ids of the model]
  std::shared_ptr<const std::vector<float>> prompt_logits;  // the same for the prompt; may be null
  std::optional<float> beam_score;
  std::string_view finish_reason;  // "stop", "length" or "tool_calls"; empty until then, and after a cancellation
};

struct Completion {
  std::vector<std::vector<int32_t>> prompts;
  std::vector<Choice> choices;    // n for each prompt, in the prompts' order
  int32_t num_cached_tokens = 0;  // of all the prompts
  std::string warning;            // the prompt's
};

}  // namespace tessera::protocol
