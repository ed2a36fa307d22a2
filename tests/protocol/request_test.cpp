// From a request's JSON to its prompt, and from a completion to its JSON.
#include "protocol/request.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "checkpoint/scratch_folder.h"
#include "protocol/byte_tokenizer.h"
#include "protocol/responder.h"

namespace tessera::protocol {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

Request parse(const std::string& fields) { return parse_request("{" + fields + "}", "line 1"); }

std::string refusal_of(const std::string& fields) {
  return error_of([&] { parse(fields); });
}

Prompter prompter_with(const std::string& chat_template) {
  const ScratchFolder folder;
  folder.write("tokenizer.json", byte_tokenizer_json());
  folder.write("tokenizer_config.json", R"({"bos_token": "<s>"})");
  if (!chat_template.empty()) folder.write("chat_template.jinja", chat_template);
  return Prompter(folder.path());
}

Prompt render(const std::string& chat_template, const std::string& messages, const std::string& more = "") {
  return prompter_with(chat_template).prepare(parse(R"("messages": [)" + messages + "]" + more));
}

constexpr const char* prints_turns = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
constexpr const char* user_says_a = R"({"role": "user", "content": "a"})";

TEST(Request, EveryOptionReachesTheEngine) {
  const Request request = parse(R"("prompt": [5], "max_completion_tokens": 3, "temperature": 0.5, "top_k": -1,
    "top_p": 0.25, "seed": 18446744073709551615, "stop_token_ids": [7], "cache_salt": "s", "stop": "x")");
  const GenerationRequest sent =
      generation_request({5}, request.options, {.end_tokens = {1, 2}, .temperature = 0.6, .top_k = 20, .top_p = 0.9});
  EXPECT_EQ(sent.max_tokens, 3);
  EXPECT_EQ(sent.temperature, 0.5);
  EXPECT_EQ(sent.top_k, -1);
  EXPECT_EQ(sent.top_p, 0.25);
  EXPECT_EQ(sent.seed, UINT64_MAX);
  EXPECT_EQ(sent.cache_salt, "s");
  EXPECT_THAT(sent.stop_tokens, ElementsAre(7, 1, 2));
  EXPECT_THAT(request.options.stop, ElementsAre("x"));
}

TEST(Request, DefaultsComeFromTheCheckpointThenFromOpenAi) {
  const Options none = parse(R"("prompt": "", "temperature": null, "max_tokens": null, "seed": null)").options;
  const GenerationRequest usual = generation_request({}, none, {});
  EXPECT_EQ(std::tuple(usual.temperature, usual.top_k, usual.top_p), std::tuple(1, 0, 1));
  EXPECT_FALSE(usual.max_tokens || usual.seed);
  const GenerationRequest tuned = generation_request({}, none, {.temperature = 0.5, .top_k = 20, .top_p = 0.75});
  EXPECT_EQ(std::tuple(tuned.temperature, tuned.top_k, tuned.top_p), std::tuple(0.5, 20, 0.75));
  EXPECT_EQ(generation_request({}, none, {.do_sample = false, .temperature = 0.5}).temperature, 0);
  EXPECT_EQ(generation_request({}, {.temperature = 2}, {.do_sample = false}).temperature, 2);
}

TEST(Request, WholeFloatsAreIntegers) {
  const Options options = parse(R"("prompt": "", "max_tokens": 8.0, "seed": -3.0, "stop_token_ids": [1e2])").options;
  EXPECT_EQ(options.max_tokens, 8);
  EXPECT_EQ(options.seed, -3);
  EXPECT_THAT(options.stop_token_ids, ElementsAre(100));
}

TEST(Request, IgnoreEosLiftsEveryEndTokenButNoStopToken) {
  const Options options = parse(R"("prompt": "", "ignore_eos": true, "stop_token_ids": [7])").options;
  EXPECT_THAT(generation_request({}, options, {.end_tokens = {128001, 128009}}).stop_tokens, ElementsAre(7));
}

TEST(Request, HarmlessAndNeutralFieldsAreAccepted) {
  EXPECT_EQ(refusal_of(R"("prompt": "a", "messages": null, "user": "u", "store": true, "metadata": {"a": 1},
    "prompt_cache_key": "k", "n": 1, "presence_penalty": 0.0, "repetition_penalty": 1.0, "logit_bias": {}, "min_p": 0,
    "logprobs": false, "stream": false, "tool_choice": "none", "response_format": {"type": "text"}, "bad_words": [],
    "prompt_logprobs": null, "max_tokens": 2, "max_completion_tokens": 2)"),
            "no error");
}

TEST(Request, BadFieldIsRefusedByName) {
  const std::pair<std::string, const char*> cases[] = {
      {R"("n": 2)", "n is not supported"},
      {R"("logprobs": 0)", "logprobs is not supported"},
      {R"("prompt_logprobs": 0)", "prompt_logprobs is not supported"},
      {R"("min_p": 0.1)", "min_p is not supported"},
      {R"("logit_bias": {"1": 1})", "logit_bias is not supported"},
      {R"("tool_choice": "required")", "tool_choice is not supported"},
      {R"("max_token": 1)", "'max_token' is not a field"},
      {R"("max_tokens": 0)", "max_tokens is 0"},
      {R"("max_tokens": 1.5)", "max_tokens is 1.5"},
      {R"("max_tokens": 4294967297)", "max_tokens is 4294967297"},
      {R"("max_tokens": 1, "max_completion_tokens": 2)", "differ"},
      {R"("temperature": -1)", "temperature is -1"},
      {R"("temperature": 1e300)", "temperature is 1e+300"},
      {R"("temperature": "1")", "temperature is a string"},
      {R"("top_p": 1.5)", "top_p is 1.5"},
      {R"("top_k": -2)", "top_k is -2"},
      {R"("seed": 1e17)", "seed is 1e+17"},
      {R"("seed": 0.5)", "seed is 0.5"},
      {R"("stop": ["a", 1])", "stop[1] is 1"},
      {R"("stop": "")", "stop string has 0 bytes"},
      {R"("stop": ")" + std::string(max_stop_string_bytes + 1, 'x') + '"', "4097 bytes"},
      {R"("stop": )" + Json(std::vector<std::string>(max_stop_strings + 1, "x")).dump(), "at most 64"},
      {R"("stop_token_ids": [1, -1])", "stop_token_ids[1] is -1"},
      {R"("stop_token_ids": )" + Json(std::vector<int>(max_stop_token_ids + 1, 1)).dump(), "at most 256"},
      {R"("ignore_eos": 1)", "ignore_eos is 1"},
      {R"("tools": [])", "tools needs messages"},
      {R"("messages": [])", "both prompt and messages"},
  };
  for (const auto& [field, message] : cases) EXPECT_THAT(refusal_of(R"("prompt": "a", )" + field), HasSubstr(message));
}

TEST(Request, BadPromptIsRefusedWithItsPlace) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "neither prompt nor messages"},
      {R"("prompt": ["a", "b"])", "a request for each prompt"},
      {R"("prompt": [1, 4294967297])", "prompt[1] is 4294967297"},
      {R"("prompt": 1)", "prompt is 1"},
      {R"("prompt": "\ud800")", "line 1 is not valid JSON"},
      {R"("messages": "a")", "messages is a string"},
      {R"("messages": [{"content": "a"}])", "messages[0].role is missing"},
      {R"("messages": [{"role": "user", "content": {}}])", "messages[0].content is an object"},
      {R"("messages": [{"role": "user", "content": [{"type": "image_url"}]}])", "content[0] is of type 'image_url'"},
      {R"("messages": [{"role": "assistant", "tool_calls": [1]}])", "messages[0].tool_calls must be"},
      {R"("messages": [], "tools": [1])", "tools[0] is 1"},
      {R"("messages": [], "tools": [{}], "tool_choice": "none")", "tool_choice is not supported"},
      {R"("messages": [], "chat_template_kwargs": {"tools": []})", "cannot set tools"},
  };
  for (const auto& [fields, message] : cases) EXPECT_THAT(refusal_of(fields), HasSubstr(message));
  EXPECT_THAT(error_of([] { parse_request("[]", "line 7"); }), HasSubstr("line 7 is an array"));
  EXPECT_THAT(error_of([] { parse_request(std::string(max_request_bytes + 1, ' '), "line 7"); }), HasSubstr("32 MiB"));
}

TEST(Prompt, ChatHasOneBosAndSoHasText) {
  const std::string with_bos = "{{ bos_token }}{{ messages[0].content }}";
  EXPECT_THAT(render(with_bos, user_says_a).token_ids, ElementsAre(bos_id, 'a'));
  EXPECT_THAT(render(with_bos, user_says_a, R"(, "add_special_tokens": true)").token_ids,
              ElementsAre(bos_id, bos_id, 'a'));
  const Prompter prompter = prompter_with(with_bos);
  EXPECT_THAT(prompter.prepare(parse(R"("prompt": "a")")).token_ids, ElementsAre(bos_id, 'a'));
  EXPECT_THAT(prompter.prepare(parse(R"("prompt": "a", "add_special_tokens": false)")).token_ids, ElementsAre('a'));
  EXPECT_THAT(prompter.prepare(parse(R"("prompt": [97])")).token_ids, ElementsAre('a'));
}

TEST(Prompt, MessagesAreNormalised) {
  const Prompt prompt = render("{{ messages | tojson }}", R"(
    {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": "n"},
    {"role": "assistant", "content": null, "tool_calls": [], "refusal": null})");
  EXPECT_EQ(prompt.text, R"([{"role": "system", "content": "ab", "name": "n"}, {"role": "assistant", "content": ""}])");
  EXPECT_EQ(prompt.warning, "");
}

TEST(Prompt, DeveloperStaysOnlyWhereTheTemplateHasThatRole) {
  const std::string developer = R"({"role": "developer", "content": "a"})";
  EXPECT_EQ(render(std::string("{% set role = 'developer' %}") + prints_turns, developer).text, "developer:a;");
  EXPECT_EQ(render(std::string("{# developer #}{{ 'A developer: ' }}") + prints_turns, developer).text,
            "A developer: system:a;");
}

TEST(Prompt, ToolHistoryIsEscapedOnce) {
  const auto calls = [](const std::string& arguments) {
    return R"({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": )" + Json(arguments).dump() +
           "}}]}";
  };
  const std::string arguments = "messages[0].tool_calls[0].function.arguments";
  const std::string as_json = "{{ " + arguments + " | tojson }}";
  EXPECT_EQ(render(as_json, calls(R"({"z":"北京","a":1})")).text, R"({"z": "北京", "a": 1})");
  EXPECT_EQ(render(as_json, calls("")).text, "{}");
  EXPECT_EQ(render("{{ '=' + " + arguments + " }}", calls(R"({"z":1})")).text, R"(={"z":1})");
  EXPECT_THAT(error_of([&] { render(as_json, calls("{")); }), HasSubstr("arguments in messages[0] is not valid JSON"));
  EXPECT_EQ(render("{{ tools | tojson }}", user_says_a, R"(, "tools": [{"name":"f","description":"a > b & 天"}])").text,
            R"([{"name": "f", "description": "a > b & 天"}])");
}

TEST(Prompt, TemplateSeesTheRequestsSettings) {
  const std::string source = "{{ add_generation_prompt, enable_thinking, tools }}";
  EXPECT_EQ(render(source, user_says_a).text, "(True, Undefined, None)");
  EXPECT_EQ(render(source, user_says_a,
                   R"(, "add_generation_prompt": false, "chat_template_kwargs": {"enable_thinking": false})")
                .text,
            "(False, False, None)");
  const Message turns[] = {{"user", "a"}};
  EXPECT_EQ(prompter_with(source).prepare({.prompt = chat_of(turns, R"({"enable_thinking": 1})")}).text,
            "(True, 1, None)");
}

TEST(Prompt, NoMessageIsDroppedSilently) {
  const std::string users_only =
      "{% for m in messages if m.role == 'user' %}{{ m.content | trim | tojson }}{% endfor %}";
  const std::string user = R"({"role": "user", "content": " a\n"}, )";
  EXPECT_EQ(render(users_only, user + user_says_a).warning, "");
  const Prompt prompt = render(users_only, user + R"({"role": "tool", "content": "a"})");
  EXPECT_EQ(prompt.text, R"("a")");
  EXPECT_THAT(prompt.warning, HasSubstr("messages[1] (tool)"));
  const std::string misspelt = R"({"role": "usr", "content": "a"})";
  EXPECT_THAT(error_of([&] { render(users_only, user + misspelt); }), HasSubstr("messages[1] has the role 'usr'"));
  EXPECT_EQ(render(prints_turns, misspelt).text, "usr:a;");
}

TEST(Prompt, WhatCannotBeTokenizedSaysWhy) {
  const ScratchFolder empty;
  const Prompter bare(empty.path());
  EXPECT_THAT(bare.prepare(parse(R"("prompt": [1, 2])")).token_ids, ElementsAre(1, 2));
  EXPECT_THAT(error_of([&] { bare.prepare(parse(R"("prompt": "a")")); }), HasSubstr("no tokenizer.json"));
  EXPECT_THAT(error_of([&] { bare.prepare(parse(R"("prompt": [1], "add_special_tokens": true)")); }),
              HasSubstr("add_special_tokens"));
  EXPECT_THAT(error_of([] { render("", user_says_a); }), HasSubstr("no chat template"));
  EXPECT_THAT(error_of([] { render(prints_turns, ""); }), HasSubstr("messages is empty"));
  const Prompter prompter = prompter_with(prints_turns);
  EXPECT_THAT(error_of([&] { prompter.prepare({.prompt = std::string(1000, 'a')}, 8); }),
              HasSubstr("context's 8 tokens"));
  const Message turns[] = {{"user", "caf\xe9"}};
  EXPECT_THAT(error_of([&] { prompter.prepare({.prompt = chat_of(turns)}); }), HasSubstr("UTF-8"));
  EXPECT_THAT(error_of([] { check_options({.stop = {"caf\xe9"}}); }), HasSubstr("UTF-8"));
}

// Without the two members that differ each time.
std::string steady_response(const std::string& fields, const std::string& id_prefix) {
  const Completion completion{
      .prompt_token_ids = {1, 2}, .token_ids = {3}, .text = "é\n", .num_cached_tokens = 1, .finish_reason = "length"};
  Json response = parse_json(completion_response(parse(fields), completion, "m"), "the response");
  EXPECT_THAT(response["id"].get<std::string>(), StartsWith(id_prefix));
  EXPECT_GT(response["created"].get<int64_t>(), 1'700'000'000);
  response.erase("id");
  response.erase("created");
  return response.dump();
}

TEST(Response, HasOpenAisShape) {
  const std::string usage =
      R"("usage":{"prompt_tokens":2,"completion_tokens":1,"total_tokens":3,"prompt_tokens_details":{"cached_tokens":1}})";
  EXPECT_EQ(steady_response(R"("prompt": "a")", "cmpl-"),
            R"({"object":"text_completion","model":"m","choices":[{"index":0,"text":"é\n","logprobs":null,)"
            R"("finish_reason":"length"}],)" +
                usage + "}");
  EXPECT_EQ(
      steady_response(R"("messages": [], "custom_id": 7, "model": "mine", "return_token_ids": true)", "chatcmpl-"),
      R"({"custom_id":7,"object":"chat.completion","model":"mine","choices":[{"index":0,"message":{"role":)"
      R"("assistant","content":"é\n","refusal":null},"logprobs":null,"finish_reason":"length","token_ids":[3]}],)" +
          usage + R"(,"prompt_token_ids":[1,2]})");
}

TEST(Response, ErrorKeepsTheCustomIdAndIsAlwaysJson) {
  EXPECT_EQ(error_response("no", R"({"custom_id": "a", "n": 2})"),
            R"({"custom_id":"a","error":{"message":"no","type":"invalid_request_error","param":null,"code":null}})");
  EXPECT_THAT(error_response("caf\xe9\n", "{"), StartsWith("{\"error\":{\"message\":\"caf\uFFFD\\n\""));
}

TEST(Response, TokenizeGivesTextAndTokens) {
  const Prompter prompter = prompter_with("x");
  EXPECT_EQ(tokenize_response(parse(R"("prompt": "a")"), prompter), R"({"text":"a","tokens":[257,97]})");
  EXPECT_EQ(tokenize_response(parse(R"("prompt": [257, 97])"), prompter), R"({"text":"<s>a","tokens":[257,97]})");
  EXPECT_THAT(error_of([&] { tokenize_response(parse(R"("prompt": [258])"), prompter); }), HasSubstr("id 258"));
  EXPECT_THAT(tokenize_response(parse(R"("messages": [)" + std::string(user_says_a) + "]"), prompter),
              HasSubstr(R"("warning":"the chat template leaves messages[0])"));
}

}  // namespace
}  // namespace tessera::protocol
