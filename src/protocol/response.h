// The JSON objects that answer a request, each as one line without its line ending.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/prompter.h"
#include "protocol/request.h"

namespace tessera::protocol {

struct Completion {
  std::vector<int32_t> prompt_token_ids;
  std::vector<int32_t> token_ids;  // with the end token, or the token that completed a stop string
  std::string text;                // with neither
  int32_t num_cached_tokens = 0;   // of the prompt
  std::string warning;             // the prompt's
  std::string_view finish_reason;  // "stop" or "length"; empty until then, and after a cancellation
};

// OpenAI's chat.completion for a chat, else its text_completion.
std::string completion_response(const Request& request, const Completion& completion, std::string_view model_name);

// {"error": {...}}, with the custom_id of `request_text` if that much of it can be read.
std::string error_response(std::string_view message, std::string_view request_text);

// {"text": ..., "tokens": [...]}, with the request's custom_id.
std::string tokenize_response(const Request& request, const Prompter& prompter);

}  // namespace tessera::protocol
