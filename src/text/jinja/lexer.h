// Cuts a template into tokens, applying Jinja2's white-space control with trim_blocks and lstrip_blocks on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::jinja {

enum class TokenKind : uint8_t {
  data,  // text outside tags
  print_begin,
  print_end,
  block_begin,
  block_end,
  name,
  string,  // with its escapes resolved
  integer,
  real,
  symbol,
  end,
};

struct Token {
  TokenKind kind = TokenKind::end;
  std::string text;
  int line = 1;
};

// The last token is `end`. `line` follows the work, so that it holds the place of any Error.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace tessera::jinja
