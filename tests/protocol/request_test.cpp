// From a request's JSON to its prompt, and from a completion to its JSON.
#include "protocol/request.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/scratch_folder.h"
#include "protocol/byte_tokenizer.h"
#include "protocol/generation.h"
#include "protocol/response.h"
#include "text/reply_parser.h"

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
      {R"("n": 0)", "n is 0"},
      {R"("cache_salt": ")" + std::string(1025, 's') + '"', "cache_salt has 1025 bytes"},
      {R"("custom_id": [")" + std::string(1021, 'i') + "\"]", "custom_id has 1025 bytes"},
      {R"("logprobs": true)", "logprobs is true"},
      {R"("prompt_logprobs": 21)", "prompt_logprobs is 21"},
      {R"("top_logprobs": 1)", "top_logprobs needs messages"},
      {R"("presence_penalty": 3)", "presence_penalty is 3"},
      {R"("stream": true)", "stream needs the server"},
      {R"("stream_options": {})", "needs stream"},
      {R"("response_format": {"type": "json_schema"})", "json_schema.schema is missing"},
      {R"("structured_outputs": {"regex": "a", "choice": ["a"]})", "more than one"},
      {R"("structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"})", "both constrain"},
      {R"("structured_outputs": {"regex": "a"}, "ignore_eos": true)", "ignore_eos cannot"},
      {R"("structured_outputs": {"regex": "a"}, "min_tokens": 1)", "min_tokens cannot"},
      {R"("best_of": 2)", "best_of is not supported"},
      {R"("logit_bias": {"1x": 1})", "key '1x'"},
      {R"("tool_choice": "required")", "tool_choice needs messages"},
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
      {R"("prompt": ["a", 1])", "prompt[1] is 1"},
      {R"("prompt": [1, 4294967297])", "prompt[1] is 4294967297"},
      {R"("prompt": 1)", "prompt is 1"},
      {R"("prompt": "\ud800")", "line 1 is not valid JSON"},
      {R"("messages": "a")", "messages is a string"},
      {R"("messages": [{"content": "a"}])", "messages[0].role is missing"},
      {R"("messages": [{"role": "user", "content": {}}])", "messages[0].content is an object"},
      {R"("messages": [{"role": "user", "content": [{"type": "image_url"}]}])", "content[0] is of type 'image_url'"},
      {R"("messages": [{"role": "assistant", "tool_calls": [1]}])", "messages[0].tool_calls must be"},
      {R"("messages": [], "tools": [1])", "tools[0] is 1"},
      {R"("messages": [], "tool_choice": "required")", "has no tools"},
      {R"("messages": [], "tool_choice": "any")", "tool_choice must be"},
      {R"("messages": [], "top_logprobs": 1)", "needs logprobs"},
      {R"("messages": [{"role": "user", "contents": "a"}])", "messages[0].content is missing"},
      {R"("url": "/v1/completions", "body": {"prompt": "a"})", "Move the fields of body"},
      {R"("messages": [], "echo": true)", "echo needs a prompt"},
      {R"("n": 128, "prompt": [[1], [1], [1], [1], [1], [1], [1], [1], [1]])", "1152 choices"},
      {R"("messages": [], "chat_template_kwargs": {"tools": []})", "cannot set tools"},
  };
  for (const auto& [fields, message] : cases) EXPECT_THAT(refusal_of(fields), HasSubstr(message));
  EXPECT_THAT(error_of([] { parse_request("[]", "line 7"); }), HasSubstr("line 7 is an array"));
  EXPECT_THAT(error_of([] { parse_request(std::string(max_request_bytes + 1, ' '), "line 7"); }), HasSubstr("32 MiB"));
}

TEST(Request, RoutesListUnknownFieldsButRefuseUnsupportedOnes) {
  const auto parse_chat = [](const std::string& fields) { return parse_request("{" + fields + "}", "", Route::chat); };
  EXPECT_THAT(parse_chat(R"("messages": [], "mine": 1, "stream": true, "stream_options": {"x": 1})").unknown_fields,
              ElementsAre("mine", "stream_options.x"));
  for (const auto& [fields, param] : {std::pair{R"("prompt": "a")", "messages"},
                                      {R"("messages": [], "guided_json": {})", "guided_json"},
                                      {R"("messages": [], "top_p": 2)", "top_p"}}) {
    try {
      parse_chat(fields);
      ADD_FAILURE() << fields;
    } catch (const Error& error) {
      EXPECT_EQ(failure_of(error).param, param);
    }
  }
  EXPECT_EQ(failure_of(std::bad_alloc()).status, 500);
}

TEST(Prompt, ReasoningEffortReachesATemplateThatHasASettingForIt) {
  const std::string source = "{{ reasoning_effort, enable_thinking }}";
  EXPECT_EQ(render(source, user_says_a, R"(, "reasoning_effort": "low")").text, "('low', True)");
  EXPECT_EQ(render(source, user_says_a, R"(, "reasoning_effort": "none")").text, "('none', False)");
  EXPECT_EQ(render(prints_turns, user_says_a, R"(, "reasoning_effort": "none")").text, "user:a;");
  EXPECT_THAT(error_of([] { render(prints_turns, user_says_a, R"(, "reasoning_effort": "low")"); }),
              HasSubstr("no setting for reasoning_effort"));
}

TEST(Tools, SchemaTypesAnArgumentThatComesBare) {
  const Tool tool{"f", std::make_shared<const Json>(parse_json(R"({"properties": {
    "text": {"type": "string"}, "count": {"type": "integer"}, "listed": {"enum": ["1", "2"]},
    "optional": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "loop": {"$ref": "#/$defs/loop"}},
    "$defs": {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}})",
                                                               "the schema"))};
  std::string values;
  for (const char* name : {"text", "count", "listed", "optional", "loop", "unknown"}) {
    values += ParameterType(&tool, name).to_json("1") + ParameterType(&tool, name).to_json("None") + ' ';
  }
  EXPECT_EQ(values, R"("1""None" 1"None" "1""None" "1"null 1null 1null )");
}

// Published templates are the truth about each format: what one prints for a turn must parse back to that turn.
class PublishedTemplates : public testing::Test {
 protected:
  void SetUp() override {
    const char* corpus = std::getenv("TESSERA_CORPUS");
    if (corpus == nullptr || *corpus == 0) GTEST_SKIP() << "TESSERA_CORPUS is not set";
    templates_ = std::filesystem::path(corpus) / "chat_templates";
    model_.write("tokenizer.json", byte_tokenizer_json());
    model_.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  }

  Prompter prompter(const std::string& name) const { return Prompter(model_.path(), templates_ / (name + ".jinja")); }

  // What the template prints for `turn` between the generation prompt and the end token, parsed.
  static Reply round_trip(const Prompter& prompter, const std::string& turn, const std::string& more) {
    const std::string opening = more + R"("messages": [)" + user_says_a;
    const Request request = parse(opening + "]");
    const std::string prompt = prompter.prepare(request).text;
    std::string text = prompter.prepare(parse(opening + ", " + turn + R"(], "add_generation_prompt": false)")).text;
    // QwQ's generation prompt ends with a <think> that its past turns lack.
    const std::string shared = prompt.substr(0, prompt.rfind("<think>"));
    text.erase(text.begin(), std::mismatch(text.begin(), text.end(), shared.begin(), shared.end()).first);
    text.resize(std::min({text.find("<|im_end|>"), text.find("<|eot_id|>"), text.find("</s>"), text.size()}));
    ReplyParser parser(std::make_shared<const ReplySyntax>(reply_syntax(request, prompter, prompt)));
    Reply reply;
    parser.push(text, reply);
    parser.finish(reply);
    return reply;
  }

  ScratchFolder model_;
  std::filesystem::path templates_;
};

TEST_F(PublishedTemplates, ToolCallsParseBackAndOtherFormatsAreUnknown) {
  using enum ToolFormat;
  const std::map<std::string, ToolFormat> formats = {{"NousResearch-Hermes-3-Llama-3.1-8B-tool_use", hermes},
                                                     {"Qwen-QwQ-32B", hermes},
                                                     {"Qwen-Qwen2.5-7B-Instruct", hermes},
                                                     {"Qwen-Qwen3-0.6B", hermes},
                                                     {"Qwen3-Instruct-2507", hermes},
                                                     {"Qwen3-Coder", qwen3_coder},
                                                     {"meta-llama-Llama-3.1-8B-Instruct", llama3},
                                                     {"meta-llama-Llama-3.2-3B-Instruct", llama3},
                                                     {"mistralai-Mistral-Nemo-Instruct-2407", mistral},
                                                     {"Mistral-Small-3.2-24B-Instruct-2506", mistral_args}};
  const std::string tools = R"("tools": [{"type": "function", "function": {"name": "f", "description": "d",
    "parameters": {"type": "object", "properties": {"s": {"type": "string", "description": "d"},
                                                    "id": {"type": "string", "description": "d"}}}}}], )";
  const std::string arguments = R"({"s": " 北\"}\n<b>\n", "id": "42", "n": 42, "b": true, "o": {"k": [1.5, null]}})";
  const auto call = [](const std::string& given) {
    return R"({"id": "call00001", "type": "function", "function": {"name": "f", "arguments": )" + given + "}}";
  };
  size_t num_known = 0;
  for (const auto& file : std::filesystem::directory_iterator(templates_)) {
    const std::string name = file.path().stem();
    SCOPED_TRACE(name);
    const Prompter model = prompter(name);
    ASSERT_EQ(model.tool_format(), formats.contains(name) ? formats.at(name) : none);
    if (model.tool_format() == none) continue;
    ++num_known;
    Reply expected{.tool_calls = {{"f", arguments}}};
    std::string calls = call(arguments);
    if (model.tool_format() != llama3) {
      expected.tool_calls.push_back({"f", "{}"});
      calls += ", " + call("{}");
    }
    EXPECT_EQ(round_trip(model, R"({"role": "assistant", "tool_calls": [)" + calls + "]}", tools), expected);
  }
  EXPECT_EQ(num_known, formats.size());
}

TEST_F(PublishedTemplates, RenderedPromptSaysWhetherTheReplyReasons) {
  const auto state = [&](const std::string& name, const std::string& thinks) {
    const Request request = parse(
        format_text(R"("messages": [{}], "chat_template_kwargs": {{"enable_thinking": {}}})", user_says_a, thinks));
    const Prompter model = prompter(name);
    return reply_syntax(request, model, model.prepare(request).text).reasoning;
  };
  EXPECT_EQ(state("Qwen-Qwen3-0.6B", "true"), Reasoning::possible);
  EXPECT_EQ(state("Qwen-Qwen3-0.6B", "false"), Reasoning::off);
  EXPECT_EQ(state("Qwen-QwQ-32B", "true"), Reasoning::open);
  EXPECT_EQ(state("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "true"), Reasoning::open);
  EXPECT_EQ(state("Qwen-Qwen2.5-7B-Instruct", "true"), Reasoning::off);
  EXPECT_EQ(round_trip(prompter("Qwen-Qwen3-0.6B"), R"({"role": "assistant", "reasoning": "r", "content": "c"})", ""),
            (Reply{.reasoning = "r", .content = "c"}));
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
  // Of a call that was cut short.
  EXPECT_EQ(render("{{ " + arguments + " }}", calls(R"({"z": "Be)")).text, R"({"z": "Be)");
  EXPECT_EQ(render("{% for k, v in " + arguments + " | items %}{{ k }}={{ v }}{% endfor %}", calls(R"({"z)")).text,
            R"(unfinished_arguments={"z)");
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
  EXPECT_EQ(prompter_with(source).prepare({.prompts = {chat_of(turns, R"({"enable_thinking": 1})")}}).text,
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
  EXPECT_THAT(render(prints_turns, user_says_a, R"(, "tools": [{"name": "f"}])").warning,
              HasSubstr("leaves the tools"));
  EXPECT_THAT(render(prints_turns, R"({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]})").warning,
              HasSubstr("messages[0] (assistant)"));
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
  EXPECT_THAT(error_of([&] { prompter.prepare({.prompts = {std::string(1000, 'a')}}, 8); }),
              HasSubstr("maximum context length is 8 tokens"));
  const Message turns[] = {{"user", "caf\xe9"}};
  EXPECT_THAT(error_of([&] { prompter.prepare({.prompts = {chat_of(turns)}}); }), HasSubstr("UTF-8"));
  EXPECT_THAT(error_of([] { check_options({.stop = {"caf\xe9"}}); }), HasSubstr("UTF-8"));
}

// Without the two members that differ each time.
std::string steady_response(const std::string& fields, const std::string& id_prefix) {
  const Completion completion{.prompts = {{1, 2}},
                              .choices = {{.token_ids = {3}, .reply = {.content = "é\n"}, .finish_reason = "length"}},
                              .num_cached_tokens = 1};
  Json response = parse_json(ResponseWriter(parse(fields), {}).whole(completion, "m"), "the response");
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
  EXPECT_EQ(error_response({.message = "no"}, R"({"custom_id": "a", "n": 2})"),
            R"({"custom_id":"a","error":{"message":"no","type":"invalid_request_error","param":null,"code":null}})");
  EXPECT_THAT(error_response({.message = "caf\xe9\n"}, "{"), StartsWith("{\"error\":{\"message\":\"caf\uFFFD\\n\""));
}

TEST(Response, DetokenizeSpellsOutEveryToken) {
  const Prompter prompter = prompter_with("x");
  EXPECT_EQ(detokenize_response(R"({"model": "m", "tokens": [257, 97]})", prompter), R"({"prompt":"<s>a"})");
  EXPECT_THAT(error_of([&] { detokenize_response(R"({"tokens": [259]})", prompter); }), HasSubstr("id 259"));
  EXPECT_THAT(error_of([&] { detokenize_response("{}", prompter); }), HasSubstr("tokens is missing"));
}

TEST(Response, TokenizeGivesTextAndTokens) {
  const Prompter prompter = prompter_with("x");
  EXPECT_EQ(tokenize_response(parse(R"("prompt": "a")"), prompter), R"({"text":"a","tokens":[257,97]})");
  EXPECT_EQ(tokenize_response(parse(R"("prompt": [257, 97])"), prompter), R"({"text":"<s>a","tokens":[257,97]})");
  EXPECT_THAT(error_of([&] { tokenize_response(parse(R"("prompt": [259])"), prompter); }), HasSubstr("id 259"));
  EXPECT_THAT(tokenize_response(parse(R"("messages": [)" + std::string(user_says_a) + "]"), prompter),
              HasSubstr(R"("warning":"the chat template leaves messages[0])"));
}

}  // namespace
}  // namespace tessera::protocol
