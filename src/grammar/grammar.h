// What a reply can be held to.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace tessera::grammar {

struct JsonObject {};

struct JsonSchema {
  std::string schema;  // JSON text
};

// Matches the whole reply.
struct Regex {
  std::string pattern;
};

struct Choice {
  std::vector<std::string> options;
};

// Starts at the rule `root`.
struct Ebnf {
  std::string rules;
};

// Text around an object of arguments.
struct ToolCall {
  std::string name;  // for errors only
  std::string before;
  std::string schema;  // JSON text
  std::string after;
};

// before, call, (separator, call)..., after. A special token spelled in any text but a schema stands for that token.
struct ToolCalls {
  enum class Arguments {
    json,
    xml,  // for each argument "<parameter=NAME>\nVALUE\n</parameter>\n", where VALUE is a bare string or else JSON
  };

  std::vector<ToolCall> tools;  // each call is one of these
  Arguments arguments = Arguments::json;
  std::string before;
  std::string separator;
  std::string after;
  bool parallel = false;  // whether more than one call may follow
};

// Any text, which may be the whole reply. Only the calls, which follow it, may hold their `opener`.
struct TextThenCalls {
  std::string opener;
  ToolCalls calls;
};

struct Grammar {
  std::variant<JsonObject, JsonSchema, Regex, Choice, Ebnf, ToolCalls, TextThenCalls> answer;

  // With an end marker, the reply is free text up to it, then a little white space, then the answer. With a start
  // marker too, the reply either opens with that and goes on so, or is the answer alone. Either may be a special token.
  std::string reasoning_start;
  std::string reasoning_end;

  std::optional<ToolCalls> or_calls;  // which may come in place of the answer
};

}  // namespace tessera::grammar
