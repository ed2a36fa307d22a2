// A Jinja template, in the dialect and with the settings that transformers uses for chats.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "text/jinja/syntax.h"

namespace tessera::jinja {

// Immutable: any number of threads may use one at once. Its errors give `name` and a line number.
class Template {
 public:
  Template(std::string_view source, std::string name);

  std::string render(const Dict& variables) const;

  bool has_string_literal(std::string_view text) const { return string_literals_.contains(text); }

 private:
  std::string name_;
  Block program_;
  std::set<std::string, std::less<>> string_literals_;
};

}  // namespace tessera::jinja
