// Detokenizes an answer and ends it at its first stop.
#include "protocol/transcript.h"

#include <span>
#include <utility>

#include "base/format.h"

namespace tessera::protocol {

Transcript::Transcript(const Request& request, Prompt prompt, const std::optional<Tokenizer>& tokenizer)
    : stops_(request.options.stop),
      completion_{.prompt_token_ids = std::move(prompt.token_ids), .warning = std::move(prompt.warning)} {
  if (tokenizer) {
    // A chat's answer stands alone, while a completion continues its prompt.
    const bool is_chat = std::holds_alternative<Chat>(request.prompt);
    detokenizer_.emplace(*tokenizer, is_chat ? std::span<const int32_t>() : completion_.prompt_token_ids);
  } else if (!request.options.stop.empty()) {
    fail("stop strings need a tokenizer, and the model has no tokenizer.json. Use stop_token_ids.");
  }
}

std::string Transcript::decode(int32_t token) {
  if (detokenizer_) return detokenizer_->push(token);
  return format_text("{}{}", completion_.text.empty() ? "" : " ", token);
}

void Transcript::add(const Event& event) {
  if (finished_) return;
  if (event.token) {
    completion_.token_ids.push_back(*event.token);
    completion_.num_cached_tokens = event.num_cached_tokens;
    if (event.finish != FinishReason::stop) completion_.text += stops_.push(decode(*event.token));
  }
  if (event.finish == FinishReason::none && !stops_.stopped()) return;

  finished_ = true;
  if (detokenizer_ && !stops_.stopped()) completion_.text += stops_.push(detokenizer_->finish());
  completion_.text += stops_.finish();
  if (stops_.stopped() || event.finish == FinishReason::stop) {
    completion_.finish_reason = "stop";
  } else if (event.finish == FinishReason::length) {
    completion_.finish_reason = "length";
  } else if (event.finish == FinishReason::error) {
    error_ = event.error;
  }
}

}  // namespace tessera::protocol
