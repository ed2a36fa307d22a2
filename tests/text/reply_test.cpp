// A reply is the same however its text is cut, and what has been sent of it is never taken back.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/format.h"
#include "text/reply_parser.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

using enum ToolFormat;

// "reasoning|content|name(arguments)..."
std::string summary_of(const Reply& reply) {
  std::string summary = reply.reasoning + '|' + reply.content + '|';
  for (const ToolCall& call : reply.tool_calls) summary += format_text("{}({})", call.name, call.arguments);
  return summary;
}

bool extends(const Reply& later, const Reply& earlier) {
  if (later.tool_calls.size() < earlier.tool_calls.size()) return false;
  for (size_t i = 0; i < earlier.tool_calls.size(); ++i) {
    const ToolCall& was = earlier.tool_calls[i];
    const ToolCall& is = later.tool_calls[i];
    const bool is_last = i + 1 == earlier.tool_calls.size();
    if (is_last ? is.name != was.name || !is.arguments.starts_with(was.arguments) : is != was) return false;
  }
  return later.reasoning.starts_with(earlier.reasoning) && later.content.starts_with(earlier.content);
}

std::string parse(const ReplySyntax& syntax, const std::vector<std::string_view>& pieces, bool finish = true) {
  ReplyParser parser(std::make_shared<const ReplySyntax>(syntax));
  Reply reply;
  for (size_t i = 0; i < pieces.size() + (finish ? 1 : 0); ++i) {
    const Reply before = reply;
    i < pieces.size() ? parser.push(pieces[i], reply) : parser.finish(reply);
    EXPECT_TRUE(extends(reply, before)) << summary_of(before) << " became " << summary_of(reply);
  }
  return summary_of(reply);
}

// Cuts the text at each one or two places, and at all of them.
void expect_reply(const ReplySyntax& syntax, std::string_view text, const std::string& expected) {
  std::vector<std::string_view> characters;
  std::vector<size_t> cuts = {0};
  for (; cuts.back() < text.size(); cuts.push_back(cuts.back() + characters.back().size())) {
    characters.push_back(utf8::first_character(text.substr(cuts.back())));
  }
  ASSERT_EQ(parse(syntax, characters), expected) << text;
  for (const size_t first : cuts) {
    for (const size_t second : cuts) {
      if (second < first) continue;
      ASSERT_EQ(parse(syntax, {text.substr(0, first), text.substr(first, second - first), text.substr(second)}),
                expected)
          << text << " cut at " << first << " and " << second;
    }
  }
}

TEST(ReplyParser, PlainTextPassesAtOnceAndUnchanged) {
  EXPECT_EQ(parse({}, {" <think>a<tool_call> \n"}, false), "| <think>a<tool_call> \n|");
  for (const ToolFormat format : {hermes, qwen3_coder, llama3, mistral}) {
    expect_reply({Reasoning::possible, format}, "\n a < b [TOOL <tool_ \n", "|\n a < b [TOOL <tool_ \n|");
    expect_reply({Reasoning::possible, format}, " \n", "| \n|");
  }
}

TEST(ReplyParser, ReasoningBeginsWhereThePromptSays) {
  expect_reply({Reasoning::possible}, "\n<think>\né </th b\n</think>\n\nc </think>\n", "é </th b|c </think>\n|");
  expect_reply({Reasoning::possible}, "a <think>b</think>", "|a <think>b</think>|");
  expect_reply({Reasoning::possible}, "<thi", "|<thi|");
  expect_reply({Reasoning::open}, "a\n</think>\n\nb", "a|b|");
  expect_reply({Reasoning::open}, "<think>a</think>b", "a|b|");
  expect_reply({Reasoning::open, hermes}, R"(<tool_call>{"name": "f"} </thi)", R"(<tool_call>{"name": "f"} </thi||)");
}

TEST(ReplyParser, HermesCalls) {
  const ReplySyntax syntax{Reasoning::possible, hermes};
  expect_reply(syntax,
               "<think>r</think>\nSo:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"id\": 42}}\n</tool_call>\n",
               R"(r|So:|f({"id": 42}))");
  expect_reply(syntax, R"(<tool_call>{"name":"f"}</tool_call> <tool_call>{"name":"g","arguments":null}</tool_call>)",
               "||f({})g({})");
  expect_reply(syntax, R"(a <tool_call>{"arguments": {"s": "}\"</tool_call>\\"}, "name": "f"}</tool_call> b)",
               R"(|a  b|f({"s": "}\"</tool_call>\\"}))");
  expect_reply(syntax, R"(<tool_call>{"name": "f", "arguments": "{\"é\": 1}"})", R"(||f({"é": 1}))");
  expect_reply(syntax, R"(<tool_call>{"name": "f", "arguments": {"a": [1)", R"(||f({"a": [1))");
}

TEST(ReplyParser, WhatIsNoCallStaysContent) {
  for (const std::string text : {"Use <tool_call> tags ", R"(<tool_call>{"a": 1}</tool_call>)", "<tool_call>{\"na"}) {
    expect_reply({.tool_format = hermes}, text, '|' + text + '|');
    expect_reply({.tool_format = qwen3_coder}, text, '|' + text + '|');
  }
  for (const std::string text : {R"( {"name": "Ann", "parameters": {}} )", "{a}", R"(So {"name": "f"})"}) {
    expect_reply({.tool_format = llama3, .tools = {{"f"}}}, text, '|' + text + '|');
  }
}

TEST(ReplyParser, Llama3AndMistralCalls) {
  const ReplySyntax llama{.tool_format = llama3, .tools = {{"f"}}};
  expect_reply(llama, R"({"type": "function", "name": "f", "parameters": {"a": 1}}; {"name": "f"})",
               R"(||f({"a": 1})f({}))");
  expect_reply(llama, R"(<|python_tag|>{"name": "f", "parameters": {}})", "||f({})");
  expect_reply({.tool_format = mistral}, R"(a[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "1"}, {"name": "g"}])",
               "|a|f({})g({})");
  expect_reply({.tool_format = mistral_args},
               R"([TOOL_CALLS]f[CALL_ID]1[ARGS]{"a": 1}[TOOL_CALLS]g{}[TOOL_CALLS]h[ARGS])",
               R"(||f({"a": 1})g({})h({}))");
}

TEST(ReplyParser, Qwen3CoderWritesStringsBare) {
  expect_reply({.tool_format = qwen3_coder},
               "<tool_call>\n<function=f>\n<parameter=s>\n \"é\"\n\n</parameter>\n<parameter=b>True</parameter>\n"
               "</function>\n</tool_call>\n<tool_call><function=g></function>",
               R"(||f({"s": " \"é\"\n", "b": true})g({}))");
}

TEST(ReplyParser, Qwen3CoderTypesArgumentsThroughAReferenceAtTheRoot) {
  const auto schema = std::make_shared<const Json>(parse_json(
      R"({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}}})",
      "the schema"));
  expect_reply({.tool_format = qwen3_coder, .tools = {{"f", schema}}},
               "<tool_call><function=f><parameter=zip>75</parameter><parameter=n>75</parameter></function>",
               R"(||f({"zip": "75", "n": 75}))");
}

TEST(ReplyParser, TagsThatAreCutShortAfterACallAreNotContent) {
  for (const std::string end : {"</tool_c", "</tool_call>\n<tool_", R"(</tool_call><tool_call>{"name": ")"}) {
    expect_reply({.tool_format = hermes}, R"(<tool_call>{"name": "f"})" + end, "||f({})");
  }
  expect_reply({.tool_format = hermes}, R"(<tool_call>{"name": "f"}</tool_call>a <)", "|a <|f({})");
  expect_reply({.tool_format = qwen3_coder}, "<tool_call><function=f><parameter=a>1</parameter></func",
               R"(||f({"a": 1}))");
}

TEST(ReplyParser, ArgumentsStreamAndOneCallMayBeAll) {
  EXPECT_EQ(parse({.tool_format = hermes}, {R"(<tool_call>{"name": "f", "arguments": {"a": "lo)"}, false),
            R"(||f({"a": "lo))");
  expect_reply({.tool_format = hermes, .parallel_calls = false}, R"(<tool_call>{"name":"f"}<tool_call>{"name":"g"} a)",
               "||f({})");
}

TEST(ReplyParser, AnyJumbleOfMarkersParsesAsItDoesWhole) {
  const std::vector<std::string_view> parts = {"<think>",
                                               "</think>",
                                               "<tool_call>",
                                               "</tool_call>",
                                               "[TOOL_CALLS]",
                                               "[ARGS]",
                                               "[CALL_ID]",
                                               "<|python_tag|>",
                                               "<function=f>",
                                               "</function>",
                                               "<parameter=a>",
                                               "</parameter>",
                                               R"({"name": "f")",
                                               R"(, "arguments": )",
                                               "{",
                                               "}",
                                               "[",
                                               "]",
                                               "\"",
                                               "\\",
                                               ",",
                                               ":",
                                               "\n",
                                               " ",
                                               "f",
                                               "1",
                                               "<"};
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    const ReplySyntax syntax{static_cast<Reasoning>(round % 7 % 3), static_cast<ToolFormat>(round % 6), {{"f"}}};
    const std::vector<std::string_view> markers = syntax.markers();
    std::string text = round % 7 < 4 || markers.empty() ? "" : "</think>" + std::string(markers.front());
    for (int i = 0; i < 12; ++i) text += parts[random() % parts.size()];
    std::vector<std::string_view> pieces;
    for (size_t at = 0; at < text.size(); at += pieces.back().size()) {
      pieces.push_back(std::string_view(text).substr(at, 1 + random() % 4));
    }
    ASSERT_EQ(parse(syntax, pieces), parse(syntax, {text})) << text;
  }
}

}  // namespace
}  // namespace tessera
