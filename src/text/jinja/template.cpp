// Joins the lexer, the parser and the interpreter, and says where their errors arise.
#include "text/jinja/template.h"

#include <utility>

#include "text/jinja/interpreter.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  if (source.size() > max_source_bytes) fail("{} is longer than {} MiB", name_, max_source_bytes >> 20);
  if (!is_utf8(source)) fail("{} is not valid UTF-8. Save it as UTF-8", name_);
  int line = 1;
  try {
    const std::vector<Token> tokens = tokenize(source, line);
    for (const Token& token : tokens) {
      if (token.kind == TokenKind::string) string_literals_.insert(token.text);
    }
    program_ = parse(tokens, line);
  } catch (const Error& error) {
    fail("{}, line {}: {}", name_, line, error.what());
  }
}

std::string Template::render(const Dict& variables) const {
  int line = 1;
  try {
    return interpret(program_, variables, line);
  } catch (const Error& error) {
    fail("{}, line {}: {}", name_, line, error.what());
  }
}

}  // namespace tessera::jinja
