// The input is a template, which is parsed and then rendered with a chat that has every kind of value.
#include <nlohmann/json.hpp>

#include "fuzzer.h"
#include "text/jinja/strings.h"
#include "text/jinja/template.h"

using namespace tessera;

namespace {

constexpr std::string_view chat = R"({
  "messages": [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Größe <b>'İß'</b> 日本 😀?"},
    {"role": "assistant", "content": "<think>hm</think>", "tool_calls": [
      {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"a": [1, 2.5, null]}}}]},
    {"role": "tool", "tool_call_id": "call12345", "content": "7"}],
  "tools": [{"type": "function", "function": {"name": "f", "description": "Adds.", "parameters": {
    "type": "object", "properties": {"a": {"type": "array", "description": "Terms."}}, "required": ["a"]}}}],
  "add_generation_prompt": true, "bos_token": "<s>", "eos_token": "</s>",
  "s": "a b,É\r\nc", "n": -3, "u": 18446744073709551615, "f": 1e308, "l": [3, 1, 2], "d": {"b": 1, "a": null}})";

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const jinja::Value variables = jinja::Value::from_json(parse_json(chat, "the chat"));
  std::string text;
  fuzz::accepts([&] { text = jinja::Template(fuzz::text_of(data, size), "input").render(variables.as_dict()); });
  fuzz::require(jinja::is_utf8(text), "a prompt is UTF-8");
  return 0;
}
