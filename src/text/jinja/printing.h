// Turns values into text as Python does: str(), json.dumps(), and the two kinds of format string.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace tessera::jinja {

Text to_text(const Value& value, Budget& budget);

// A string with HTML's five special characters escaped, unless it is markup already.
Text to_markup(const Value& value, Budget& budget);

struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget);

// `pattern % arguments`, with %s, %r, %d and %%.
std::string format_percent(const Value& pattern, const Value& arguments, Budget& budget);

// `pattern.format(...)`, with {}, {0} and {name}.
std::string format_braces(std::string_view pattern, const Call& call);

}  // namespace tessera::jinja
