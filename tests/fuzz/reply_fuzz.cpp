// The input is a model's text, which is parsed in every syntax: whole, by characters, and in uneven pieces.
#include <nlohmann/json.hpp>
#include <random>

#include "fuzzer.h"
#include "text/jinja/strings.h"
#include "text/reply_parser.h"

using namespace tessera;

namespace {

using Syntax = std::shared_ptr<const ReplySyntax>;

std::vector<Syntax> all_syntaxes() {
  const auto parameters = std::make_shared<const Json>(parse_json(
      R"({"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "r": {"$ref": "#/$defs/r"}},
          "$defs": {"r": {"anyOf": [{"const": true}, {"enum": [[], {}]}]}}})",
      "the parameters"));
  using enum ToolFormat;
  std::vector<Syntax> syntaxes;
  for (const ToolFormat format : {none, hermes, qwen3_coder, llama3, mistral, mistral_args}) {
    for (const Reasoning reasoning : {Reasoning::off, Reasoning::possible, Reasoning::open}) {
      for (const bool parallel : {false, true}) {
        syntaxes.push_back(std::make_shared<const ReplySyntax>(
            ReplySyntax{reasoning, format, {{"f", parameters}, {"g", nullptr}}, parallel}));
      }
    }
  }
  return syntaxes;
}

// What a client has been sent cannot be taken back.
bool extends(const Reply& later, const Reply& earlier) {
  if (later.tool_calls.size() < earlier.tool_calls.size()) return false;
  for (size_t i = 0; i < earlier.tool_calls.size(); ++i) {
    const ToolCall& call = later.tool_calls[i];
    const ToolCall& was = earlier.tool_calls[i];
    const bool may_grow = i + 1 == earlier.tool_calls.size();
    if (may_grow ? call.name != was.name || !call.arguments.starts_with(was.arguments) : call != was) return false;
  }
  return later.reasoning.starts_with(earlier.reasoning) && later.content.starts_with(earlier.content);
}

bool is_utf8(const Reply& reply) {
  for (const ToolCall& call : reply.tool_calls) {
    if (!jinja::is_utf8(call.name) || !jinja::is_utf8(call.arguments)) return false;
  }
  return jinja::is_utf8(reply.reasoning) && jinja::is_utf8(reply.content);
}

Reply parse_in_pieces(const Syntax& syntax, std::string_view text, size_t max_piece_bytes) {
  std::minstd_rand random(std::hash<std::string_view>()(text));
  ReplyParser parser(syntax);
  Reply reply;
  Reply sent;
  while (!text.empty()) {
    size_t size = std::min(1 + random() % max_piece_bytes, text.size());
    while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
    parser.push(text.substr(0, size), reply);
    text.remove_prefix(size);
    fuzz::require(extends(reply, sent), "a reply only grows");
    sent = reply;
  }
  parser.finish(reply);
  fuzz::require(extends(reply, sent), "a reply only grows");
  return reply;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<Syntax> syntaxes = all_syntaxes();
  const std::string_view text = fuzz::text_of(data, size);
  if (!jinja::is_utf8(text)) return -1;
  const size_t hash = std::hash<std::string_view>()(text);
  for (size_t i = 0; i < syntaxes.size(); ++i) {
    // One of each format's six variants.
    if (i % 6 != hash % 6) continue;
    ReplyParser parser(syntaxes[i]);
    Reply whole;
    parser.push(text, whole);
    parser.finish(whole);
    fuzz::require(is_utf8(whole), "a reply is UTF-8");
    for (const size_t max_piece_bytes : {1, 24}) {
      fuzz::require(parse_in_pieces(syntaxes[i], text, max_piece_bytes) == whole, "any split gives the same reply");
    }
  }
  return 0;
}
