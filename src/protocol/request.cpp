// Reads and checks a request's fields.
#include "protocol/request.h"

#include <algorithm>
#include <array>
#include <utility>

#include "protocol/fields.h"
#include "protocol/messages.h"

namespace tessera::protocol {
namespace {

// They cannot change the answer.
constexpr auto harmless_fields = std::to_array<std::string_view>(
    {"user", "store", "metadata", "prompt_cache_key", "safety_identifier", "service_tier"});

constexpr auto reasoning_efforts =
    std::to_array<std::string_view>({"none", "minimal", "low", "medium", "high", "xhigh"});

struct UnsupportedField {
  std::string_view name;
  std::string_view neutral = "null";  // as JSON: the value that asks for nothing
};

// Other servers act on these, so ignoring them as unknown would change the answer.
constexpr auto unsupported_fields = std::to_array<UnsupportedField>({
    {"best_of", "1"},
    {"suffix", R"("")"},
    {"functions", "[]"},
    {"function_call", R"("none")"},
    {"modalities", R"(["text"])"},
    {"audio"},
    {"web_search_options"},
    {"use_beam_search", "false"},
    {"continue_final_message", "false"},
    {"include_stop_str_in_output", "false"},
    {"skip_special_tokens", "true"},
    {"truncate_prompt_tokens"},
    {"allowed_token_ids"},
    {"chat_template"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
});

std::shared_ptr<const Json> tools_of(const Json& value) {
  if (!value.is_array()) refuse_type(&value, "tools", "an array");
  if (value.size() > max_tools) fail("tools has {} tools, but may have at most {}.", value.size(), max_tools);
  for (size_t i = 0; i < value.size(); ++i) {
    if (!value[i].is_object()) refuse_type(&value[i], format_text("tools[{}]", i), "an object");
  }
  return std::make_shared<const Json>(value);
}

std::shared_ptr<const Json> template_variables_of(const Json& value) {
  if (!value.is_object()) refuse_type(&value, "chat_template_kwargs", "an object");
  for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
    if (value.contains(name)) fail("chat_template_kwargs cannot set {}. Give it in the request itself.", name);
  }
  // To transformers these are options, not variables.
  for (const char* name : {"chat_template", "continue_final_message"}) {
    if (value.contains(name)) fail("{} in chat_template_kwargs is not supported. Leave it out.", name);
  }
  return std::make_shared<const Json>(value);
}

void read_tool_choice(const Json& value, Chat& chat) {
  if (value.is_object() && value.value("type", Json()) == "function") {
    const Json* function = find_member(value, "function");
    chat.tool_choice = ToolChoice::named;
    chat.chosen_tool = string_of(function ? find_member(*function, "name") : nullptr, "tool_choice.function.name");
  } else if (value == "none" || value == "required") {
    chat.tool_choice = value == "none" ? ToolChoice::none : ToolChoice::required;
  } else if (value != "auto") {
    fail(R"(tool_choice must be "none", "auto", "required" or {{"type": "function", "function": {{"name": ...}}}}.)");
  }
}

std::optional<OutputFormat> response_format_of(const Json& value) {
  if (!value.is_object()) refuse_type(&value, "response_format", "an object");
  const std::string& type = string_of(find_member(value, "type"), "response_format.type");
  if (type == "text") return {};
  if (type == "json_object") return OutputFormat{};
  if (type != "json_schema") {
    fail("response_format.type is '{:.100}', but must be text, json_object or json_schema.", type);
  }
  const Json* wrapper = find_member(value, "json_schema");
  const Json* schema = wrapper ? find_member(*wrapper, "schema") : nullptr;
  if (schema == nullptr || !schema->is_object()) refuse_type(schema, "response_format.json_schema.schema", "an object");
  return OutputFormat{.kind = OutputFormat::Kind::json_schema, .text = schema->dump()};
}

std::optional<OutputFormat> structured_outputs_of(const Json& value) {
  using enum OutputFormat::Kind;
  if (!value.is_object()) refuse_type(&value, "structured_outputs", "an object");
  std::optional<OutputFormat> format;
  for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
    if (member.is_null() || (key == "json_object" && member == false)) continue;
    const std::string name = format_text("structured_outputs.{:.100}", key);
    const bool is_second = format.has_value();
    if (key == "json") {
      format = {.kind = json_schema, .text = member.is_object() ? member.dump() : string_of(&member, name)};
    } else if (key == "regex" || key == "grammar") {
      format = {.kind = key == "regex" ? regex : OutputFormat::Kind::grammar, .text = string_of(&member, name)};
    } else if (key == "choice") {
      format = {.kind = choice, .choices = strings_of(member, name)};
    } else if (key == "json_object" && boolean_of(member, name)) {
      format.emplace();
    } else {
      fail("{} is not supported. Give json, json_object, regex, choice or grammar.", name);
    }
    if (is_second) fail("structured_outputs has more than one constraint. Give one.");
  }
  return format;
}

// Each of these returns whether the field is one of its own.

// A chat has a switch and a count, and a completion a count alone.
bool read_logprobs_field(std::string_view name, const Json& value, const Json& body, Request& request) {
  std::optional<int32_t>& count = request.options.logprobs;
  if (name == "logprobs" && request.chat() == nullptr) {
    if (value != false) count = num_alternatives_of(value, name);
  } else if (name == "logprobs") {
    if (boolean_of(value, name)) count = count.value_or(0);
  } else if (name == "top_logprobs") {
    if (num_alternatives_of(value, name) == 0) return true;
    if (request.chat() == nullptr) fail("top_logprobs needs messages. With a prompt, give the count as logprobs.");
    if (body.value("logprobs", Json()) != true) fail("top_logprobs needs logprobs to be true.");
    count = value.get<int32_t>();
  } else {
    return false;
  }
  return true;
}

bool read_chat_field(std::string_view name, const Json& value, Request& request) {
  Chat unused;
  Chat& chat = request.chat() != nullptr ? std::get<Chat>(request.prompts.front()) : unused;
  bool needs_messages = true;
  if (name == "tools") {
    chat.tools = tools_of(value);
  } else if (name == "chat_template_kwargs") {
    chat.template_variables = template_variables_of(value);
  } else if (name == "add_generation_prompt") {
    chat.add_generation_prompt = boolean_of(value, name);
  } else if (name == "reasoning_effort") {
    chat.reasoning_effort = string_of(&value, name);
    if (std::ranges::find(reasoning_efforts, *chat.reasoning_effort) == reasoning_efforts.end()) {
      fail("reasoning_effort must be none, minimal, low, medium, high or xhigh.");
    }
  } else if (name == "tool_choice") {
    read_tool_choice(value, chat);
    needs_messages = chat.must_call();
  } else if (name == "parallel_tool_calls") {
    chat.parallel_tool_calls = boolean_of(value, name);
    needs_messages = false;
  } else {
    return false;
  }
  if (needs_messages && request.chat() == nullptr) fail("{} needs messages, but the request has a prompt.", name);
  return true;
}

bool read_format_field(std::string_view name, const Json& value, Request& request) {
  if (name != "response_format" && name != "structured_outputs") return false;
  std::optional<OutputFormat> format =
      name == "response_format" ? response_format_of(value) : structured_outputs_of(value);
  if (!format) return true;
  if (request.format) fail("response_format and structured_outputs both constrain the answer. Give one of them.");
  format->field = name;
  request.format = std::move(format);
  return true;
}

void note_unknown(std::string_view name, Route route, Request& request) {
  if (route == Route::line || route == Route::library) {
    fail("'{:.100}' is not a field of a request. Check its spelling, or leave it out.", name);
  }
  request.unknown_fields.emplace_back(name.substr(0, 100));
}

bool read_stream_field(std::string_view name, const Json& value, const Json& body, Route route, Request& request) {
  if (name == "stream") {
    request.stream = boolean_of(value, name);
    if (request.stream && route == Route::line) fail("stream needs the server. Leave it out, or set it to false.");
    return true;
  }
  if (name != "stream_options") return false;
  if (body.value("stream", Json()) != true) fail("stream_options needs stream to be true.");
  if (!value.is_object()) refuse_type(&value, name, "an object");
  for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
    if (member.is_null()) continue;
    const std::string place = "stream_options." + key;
    if (key == "include_usage") {
      request.include_usage = boolean_of(member, place);
    } else if (key == "continuous_usage_stats") {
      request.continuous_usage = boolean_of(member, place);
    } else {
      note_unknown(place, route, request);
    }
  }
  return true;
}

bool read_other_field(std::string_view name, const Json& value, Request& request) {
  if (name == "add_special_tokens") {
    request.add_special_tokens = boolean_of(value, name);
  } else if (name == "return_token_ids") {
    request.return_token_ids = boolean_of(value, name);
  } else if (name == "model") {
    request.model = string_of(&value, name);
  } else if (name == "custom_id") {
    check_label_size(name, value.dump().size());
    request.custom_id = std::make_shared<const Json>(value);
  } else {
    return name == "prompt" || name == "messages" ||
           std::find(harmless_fields.begin(), harmless_fields.end(), name) != harmless_fields.end();
  }
  return true;
}

bool read_unsupported_field(std::string_view name, const Json& value) {
  const auto field = std::ranges::find(unsupported_fields, name, &UnsupportedField::name);
  if (field == unsupported_fields.end()) return false;
  if (value != parse_json(field->neutral, name)) {
    fail("{} is not supported by this version. Leave it out, or set it to {}.", name, field->neutral);
  }
  return true;
}

PromptSource prompt_of(const Json& value, std::string_view name) {
  if (value.is_string()) return value.get<std::string>();
  return token_ids_of(value, name, "a string or an array of token ids");
}

std::vector<PromptSource> prompts_of(const Json& body, Route route) {
  const Json* prompt = find_member(body, "prompt");
  const Json* messages = find_member(body, "messages");
  if (route == Route::chat && messages == nullptr) refuse("messages", "messages is missing. This route needs it.");
  if (route == Route::completions && prompt == nullptr) refuse("prompt", "prompt is missing. This route needs it.");
  if (prompt == nullptr && messages == nullptr && body.contains("body")) {
    fail("the request is wrapped as for OpenAI's Batch API. Move the fields of body up, and drop method and url.");
  }
  if ((prompt == nullptr) == (messages == nullptr)) {
    fail("the request has {}. Give one of them.",
         prompt == nullptr ? "neither prompt nor messages" : "both prompt and messages");
  }
  std::vector<PromptSource> prompts;
  blaming(messages != nullptr ? "messages" : "prompt", [&] {
    if (messages != nullptr) {
      prompts.emplace_back(Chat{.messages = std::make_shared<const Json>(normalize_messages(*messages))});
    } else if (!prompt->is_array() || prompt->empty() || prompt->front().is_number()) {
      prompts.push_back(prompt_of(*prompt, "prompt"));
    } else if (prompt->size() > max_request_choices) {
      fail("prompt has {} prompts, but may have at most {}.", prompt->size(), max_request_choices);
    } else {
      for (const Json& one : *prompt) prompts.push_back(prompt_of(one, format_text("prompt[{}]", prompts.size())));
    }
  });
  return prompts;
}

void check_combinations(const Request& request) {
  const Options& options = request.options;
  const Chat* chat = request.chat();
  const char* widest = options.beam_width > options.n ? "beam_width" : "n";
  const size_t num_sequences = request.prompts.size() * std::max(options.n, options.beam_width.value_or(1));
  if (num_sequences > max_request_choices) {
    refuse(widest, "the prompts times {} make {} choices, but a request may have at most {}.", widest, num_sequences,
           max_request_choices);
  }
  if (options.echo && chat != nullptr) refuse("echo", "echo needs a prompt, but the request has messages.");
  if (options.prompt_logprobs && request.stream) {
    refuse("prompt_logprobs", "prompt_logprobs cannot be streamed. Use echo with logprobs, or set stream to false.");
  }
  const bool must_call = chat != nullptr && chat->must_call();
  if (must_call && (!chat->tools || chat->tools->empty())) {
    refuse("tool_choice", "tool_choice asks for a call, but the request has no tools.");
  }
  if (request.is_constrained() && (options.ignore_eos || options.min_tokens > 0)) {
    const char* field = options.ignore_eos ? "ignore_eos" : "min_tokens";
    refuse(field, "{} cannot be used with {}, which decides where the answer ends. Leave one out.", field,
           must_call ? "this tool_choice" : request.format->field);
  }
  const size_t num_values =
      options.embedding_bias.size() + options.draft_token_ids.size() + options.draft_logits.size();
  if (const size_t count = num_values * num_sequences; count > max_choice_values) {
    refuse(widest, "embedding_bias and the drafts have {} values over all the choices, but may have at most {}.", count,
           max_choice_values);
  }
}

}  // namespace

Chat chat_of(std::span<const Message> messages, std::string_view template_variables) {
  Json array = Json::array();
  for (const Message& message : messages) array.push_back({{"role", message.role}, {"content", message.content}});
  Chat chat{.messages = std::make_shared<const Json>(std::move(array)), .parse_reply = false};
  if (!template_variables.empty()) {
    chat.template_variables = template_variables_of(parse_json(template_variables, "chat_template_kwargs"));
  }
  return chat;
}

Request parse_request(std::string_view text, std::string_view source, Route route) {
  const Json body = parse_body(text, source);
  Request request{.prompts = prompts_of(body, route)};
  for (const auto& member : body.get_ref<const Json::object_t&>()) {
    const std::string& name = member.first;
    const Json& value = member.second;
    blaming(std::string_view(name).substr(0, 100), [&] {
      const bool is_known = value.is_null() || read_option(name, value, request.options) ||
                            read_logprobs_field(name, value, body, request) || read_chat_field(name, value, request) ||
                            read_format_field(name, value, request) ||
                            read_stream_field(name, value, body, route, request) ||
                            read_other_field(name, value, request) || read_unsupported_field(name, value);
      if (!is_known) note_unknown(name, route, request);
    });
  }
  check_options(request.options);
  if (const Json* rows = find_member(body, "draft_logits");
      rows != nullptr && !rows->empty() && rows->size() != request.options.draft_token_ids.size()) {
    refuse("draft_logits", "draft_logits has {} rows, but must have one for each of draft_token_ids.", rows->size());
  }
  check_combinations(request);
  return request;
}

}  // namespace tessera::protocol
