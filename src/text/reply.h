// A model's answer, told apart into reasoning, content and tool calls, and the formats that models write calls in.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

enum class ToolFormat : uint8_t {
  none,
  hermes,        // <tool_call>{"name": "f", "arguments": {...}}</tool_call>
  qwen3_coder,   // <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
  llama3,        // {"name": "f", "parameters": {...}}, as the whole answer
  mistral,       // [TOOL_CALLS][{"name": "f", "arguments": {...}}]
  mistral_args,  // [TOOL_CALLS]f[ARGS]{...}
};

// Reads the value of --tool-format. Throws an Error that lists the names.
ToolFormat tool_format_named(std::string_view name);

struct ToolCall {
  std::string name;
  std::string arguments;  // the text of a JSON object, unless the model wrote it badly or was cut short

  bool operator==(const ToolCall&) const = default;
};

struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> tool_calls;

  bool operator==(const Reply&) const = default;
};

}  // namespace tessera
