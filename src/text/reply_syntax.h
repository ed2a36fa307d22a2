// What a reply may hold besides content, as the chat template, the rendered prompt and the offered tools tell it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/chat_template.h"
#include "text/reply.h"

namespace tessera {

inline constexpr std::string_view reasoning_start = "<think>";
inline constexpr std::string_view reasoning_end = "</think>";

enum class Reasoning : uint8_t {
  off,
  possible,  // the reply may open with reasoning_start
  open,      // the prompt did, so the reply begins as reasoning
};

struct Tool {
  std::string name;
  std::shared_ptr<const Json> parameters;  // a JSON schema; may be null
};

// The default takes the whole reply as content.
struct ReplySyntax {
  Reasoning reasoning = Reasoning::off;
  ToolFormat tool_format = ToolFormat::none;
  std::vector<Tool> tools;
  bool parallel_calls = true;  // if not, the reply ends with its first call

  // The texts that the parser looks for, and a tokenizer may have as special tokens.
  std::vector<std::string_view> markers() const;
  const Tool* find_tool(std::string_view name) const;
};

ToolFormat tool_format_of(const ChatTemplate& chat_template);

// For a model that can reason: whether its reply to the rendered `prompt` will.
Reasoning reasoning_after(std::string_view prompt);

// Qwen3-Coder writes strings bare, so only the tool's schema tells the string "1" from the number.
class ParameterType {
 public:
  // Takes any JSON value, or else a string.
  ParameterType() = default;
  // `tool` may be null.
  ParameterType(const Tool* tool, const std::string& parameter);

  bool is_always_string() const;
  std::string to_json(std::string_view text) const;

 private:
  unsigned types_ = ~0U;  // a bit for each of JSON's types
};

// JSON's spelling of `text`, without the quotes.
std::string json_escaped(std::string_view text);
// The string that `json` spells, if it spells one.
std::optional<std::string> json_string(std::string_view json);

}  // namespace tessera
