// Names and recognises the formats of tool calls, and types the arguments that come without JSON's quotes.
#include "text/reply_syntax.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/format.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

constexpr std::array<std::string_view, 6> type_names = {"string", "number", "boolean", "null", "array", "object"};
constexpr unsigned string_type = 1;
constexpr unsigned any_type = ~0U;

unsigned type_named(std::string_view name) {
  if (name == "integer") name = "number";
  const auto found = std::ranges::find(type_names, name);
  return found == type_names.end() ? any_type : 1U << (found - type_names.begin());
}

const Json* member_of(const Json& object, const std::string& key) {
  const auto member = object.find(key);
  return member == object.end() ? nullptr : &*member;
}

// Follows "#/$defs/name" and its like. Null for any other reference.
const Json* resolve(const Json& reference, const Json& root) {
  if (!reference.is_string()) return nullptr;
  const auto& path = reference.get_ref<const std::string&>();
  const size_t slash = path.rfind('/');
  if (!path.starts_with("#/") || slash < 2) return nullptr;
  const Json* definitions = member_of(root, path.substr(2, slash - 2));
  return definitions == nullptr ? nullptr : member_of(*definitions, path.substr(slash + 1));
}

// References can form cycles, so only `num_visits` schemas are looked at.
unsigned types_of(const Json* schema, const Json& root, int& num_visits) {
  if (schema == nullptr || --num_visits < 0) return any_type;
  const auto union_of = [](const Json& list, const auto& types_of_one) {
    unsigned types = 0;
    for (const Json& item : list) types |= types_of_one(item);
    return types;
  };
  if (const Json* type = member_of(*schema, "type")) {
    return union_of(*type, [](const Json& name) {
      return name.is_string() ? type_named(name.get_ref<const std::string&>()) : any_type;
    });
  }
  if (const Json* value = member_of(*schema, "const")) return type_named(value->type_name());
  if (const Json* values = member_of(*schema, "enum")) {
    return union_of(*values, [](const Json& value) { return type_named(value.type_name()); });
  }
  for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
    if (const Json* branches = member_of(*schema, keyword)) {
      return union_of(*branches, [&](const Json& branch) { return types_of(&branch, root, num_visits); });
    }
  }
  const Json* reference = member_of(*schema, "$ref");
  return reference == nullptr ? any_type : types_of(resolve(*reference, root), root, num_visits);
}

std::optional<Json> json_in(std::string_view text) {
  try {
    return parse_json(text, "a tool call");
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

ToolFormat tool_format_named(std::string_view name) {
  using enum ToolFormat;
  constexpr std::array<std::pair<std::string_view, ToolFormat>, 6> formats = {{{"hermes", hermes},
                                                                               {"qwen3-coder", qwen3_coder},
                                                                               {"llama3", llama3},
                                                                               {"mistral", mistral},
                                                                               {"mistral-args", mistral_args},
                                                                               {"none", none}}};
  for (const auto& [known, format] : formats) {
    if (known == name) return format;
  }
  fail("'{:.100}' is not a tool format. Use hermes, qwen3-coder, llama3, mistral, mistral-args or none.", name);
}

ToolFormat tool_format_of(const ChatTemplate& chat_template) {
  const auto has = [&](std::string_view text) { return chat_template.mentions(text); };
  if (has("<tool_call>")) {
    if (has("<function=") && has("<parameter=")) return ToolFormat::qwen3_coder;
    // GLM's template has the same tag around another syntax.
    return has(R"("arguments")") || has(R"(\"arguments\")") ? ToolFormat::hermes : ToolFormat::none;
  }
  if (has("[TOOL_CALLS]")) return has("[ARGS]") ? ToolFormat::mistral_args : ToolFormat::mistral;
  if (has("<|start_header_id|>") && has(R"("parameters": )")) return ToolFormat::llama3;
  return ToolFormat::none;
}

Reasoning reasoning_after(std::string_view prompt) {
  prompt = utf8::without_trailing_spaces(prompt);
  if (prompt.ends_with(reasoning_start)) return Reasoning::open;
  return prompt.ends_with(reasoning_end) ? Reasoning::off : Reasoning::possible;
}

std::vector<std::string_view> ReplySyntax::markers() const {
  std::vector<std::string_view> texts;
  switch (tool_format) {
    case ToolFormat::hermes:
    case ToolFormat::qwen3_coder:
      texts = {"<tool_call>", "</tool_call>"};
      break;
    case ToolFormat::mistral:
    case ToolFormat::mistral_args:
      texts = {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"};
      break;
    case ToolFormat::llama3:
      texts = {"<|python_tag|>"};
      break;
    case ToolFormat::none:
      break;
  }
  if (reasoning != Reasoning::off) {
    texts.push_back(reasoning_start);
    texts.push_back(reasoning_end);
  }
  return texts;
}

const Tool* ReplySyntax::find_tool(std::string_view name) const {
  const auto found = std::ranges::find(tools, name, &Tool::name);
  return found == tools.end() ? nullptr : &*found;
}

ParameterType::ParameterType(const Tool* tool, const std::string& parameter) {
  if (tool == nullptr || !tool->parameters) return;
  const Json& root = *tool->parameters;
  // The whole schema is a reference where pydantic writes a recursive model, or zod a named one.
  const Json* reference = member_of(root, "$ref");
  for (const Json* object : {&root, reference == nullptr ? nullptr : resolve(*reference, root)}) {
    const Json* properties = object == nullptr ? nullptr : member_of(*object, "properties");
    int num_visits = 64;
    if (properties != nullptr) types_ &= types_of(member_of(*properties, parameter), root, num_visits);
  }
}

bool ParameterType::is_always_string() const { return types_ == string_type; }

std::string ParameterType::to_json(std::string_view text) const {
  // The template prints these three as Python does, and so does the model.
  const std::string_view json = text == "True" ? "true" : text == "False" ? "false" : text == "None" ? "null" : text;
  const std::optional<Json> value = json_in(json);
  // The JSON library lets a byte-order mark and whatever follows a NUL pass.
  const bool is_clean = !json.starts_with("\xEF\xBB\xBF") && json.find('\0') == std::string_view::npos;
  if (value && is_clean && !value->is_string() && (types_ & type_named(value->type_name())) != 0) {
    return std::string(json);
  }
  return '"' + json_escaped(text) + '"';
}

std::string json_escaped(std::string_view text) {
  const std::string quoted = Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

std::optional<std::string> json_string(std::string_view json) {
  const std::optional<Json> value = json_in(json);
  if (!value || !value->is_string()) return {};
  return value->get<std::string>();
}

}  // namespace tessera
