// Turns a stream of token ids into a stream of text, with constant work for each token.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/tokenizer.h"

namespace tessera {

// Every chunk is valid UTF-8, and without a prompt the chunks join to Tokenizer::decode of the same ids.
class Detokenizer {
 public:
  // The text continues `prompt`, which is not printed: a completion keeps the leading space that the first token of a
  // text loses. Leave the prompt out for text that stands alone.
  explicit Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt = {}, bool skip_special_tokens = true);

  // The text that `id` completes: empty while a character is unfinished.
  std::string push(int32_t id);

  // U+FFFD for a character that the last token left unfinished, else nothing.
  std::string finish();

  // What a token stands for in the middle of a text, which may be part of a character. Special tokens are spelled out.
  static std::string bytes_of(const Tokenizer& tokenizer, int32_t id);

 private:
  std::optional<std::string_view> printed_token(int32_t id) const;

  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  bool at_start_ = true;    // no token has been decoded yet
  std::string unfinished_;  // at most three bytes
};

}  // namespace tessera
