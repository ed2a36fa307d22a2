// Decodes each token to bytes, and lets them out a whole character at a time.
#include "text/detokenizer.h"

#include <utility>

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

void append_replacement(const TokenDecoder& decoder, size_t num_broken_bytes, std::string& text) {
  for (size_t i = 0; i < (decoder.replaces_each_byte ? num_broken_bytes : 1); ++i) text += utf8::replacement_character;
}

}  // namespace

Detokenizer::Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt, bool skip_special_tokens)
    : tokenizer_(std::move(tokenizer)), skip_special_tokens_(skip_special_tokens) {
  // An unfinished character has at most three bytes, so the last three tokens that print decide the state.
  size_t begin = prompt.size();
  for (int num_printed = 0; begin > 0 && num_printed < 3;) num_printed += printed_token(prompt[--begin]) ? 1 : 0;
  for (const int32_t id : prompt.subspan(begin)) push(id);
}

std::optional<std::string_view> Detokenizer::printed_token(int32_t id) const {
  return skip_special_tokens_ && tokenizer_.is_special(id) ? std::nullopt : tokenizer_.token_of(id);
}

std::string Detokenizer::push(int32_t id) {
  const std::optional<std::string_view> token = printed_token(id);
  if (!token) return {};
  const TokenDecoder& decoder = tokenizer_.pipeline_->decoder;
  std::string bytes(*token);
  for (const DecoderStep& step : decoder.steps) bytes = step(bytes, at_start_);
  at_start_ = false;
  bytes.insert(0, unfinished_);

  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const utf8::Scan character = utf8::scan(rest);
    if (character.kind == utf8::Scan::Kind::unfinished) break;
    if (character.kind == utf8::Scan::Kind::whole) {
      text += rest.substr(0, character.num_bytes);
    } else {
      append_replacement(decoder, character.num_bytes, text);
    }
    rest.remove_prefix(character.num_bytes);
  }
  unfinished_ = rest;
  return text;
}

std::string Detokenizer::bytes_of(const Tokenizer& tokenizer, int32_t id) {
  std::string bytes(tokenizer.token_of(id).value_or(""));
  for (const DecoderStep& step : tokenizer.pipeline_->decoder.steps) bytes = step(bytes, false);
  return bytes;
}

std::string Detokenizer::finish() {
  std::string text;
  if (!unfinished_.empty()) append_replacement(tokenizer_.pipeline_->decoder, unfinished_.size(), text);
  unfinished_.clear();
  return text;
}

}  // namespace tessera
