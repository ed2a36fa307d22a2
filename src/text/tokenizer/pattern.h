// The literal strings and regular expressions with which tokenizer.json splits and rewrites text.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace tessera {

// Immutable, and cheap to copy. Every text given to one must be valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string_view text);
  // In Oniguruma's Ruby syntax, which `tokenizers` uses. Syntax with no exact translation is an Error.
  static Pattern regex(std::string_view source);

  // Left to right, without overlap. A match may be empty, but not where the one before it ended.
  void for_each_match(std::string_view text, const std::function<void(size_t begin, size_t end)>& visit) const;

  bool occurs_in(std::string_view text) const;
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  Pattern(std::string_view source, bool is_literal);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace tessera
