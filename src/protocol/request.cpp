// Reads and checks a request's fields.
#include "protocol/request.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "protocol/fields.h"
#include "protocol/messages.h"
#include "text/jinja/strings.h"

namespace tessera::protocol {
namespace {

// They cannot change the answer.
constexpr std::array<std::string_view, 4> harmless_fields = {"user", "store", "metadata", "prompt_cache_key"};

struct UnsupportedField {
  std::string_view name;
  std::string_view neutral = "null";  // as JSON: the value that asks for nothing
};

constexpr auto unsupported_fields = std::to_array<UnsupportedField>({
    {"n", "1"},
    {"presence_penalty", "0"},
    {"frequency_penalty", "0"},
    {"logit_bias", "{}"},
    {"logprobs", "false"},
    {"top_logprobs", "0"},
    {"echo", "false"},
    {"stream", "false"},
    {"stream_options"},
    {"tool_choice", R"("auto")"},
    {"parallel_tool_calls", "true"},
    {"reasoning_effort"},
    {"response_format", R"({"type": "text"})"},
    {"min_p", "0"},
    {"repetition_penalty", "1"},
    {"min_tokens", "0"},
    {"bad_words", "[]"},
    {"prompt_logprobs"},
    {"structured_outputs", "{}"},
    {"beam_width", "1"},
    {"length_penalty", "1"},
    {"early_stopping", "false"},
    {"beam_diversity", "0"},
    {"no_repeat_ngram_size", "0"},
    {"top_p_decay", "1"},
    {"top_p_min"},
    {"top_p_reset_id"},
    {"stop_token_sequences", "[]"},
    {"bad_words_token_ids", "[]"},
    {"embedding_bias"},
    {"draft_token_ids", "[]"},
    {"draft_acceptance_threshold"},
});

bool boolean_of(const Json& value, std::string_view name) {
  if (!value.is_boolean()) refuse_type(&value, name, "true or false");
  return value.get<bool>();
}

// 8.0 counts, since data frames write integers so, up to where a double stops holding every integer.
bool is_whole(const Json& value) {
  if (!value.is_number_float()) return value.is_number();
  const auto real = value.get<double>();
  return real == std::trunc(real) && std::abs(real) < 0x1p53;
}

bool is_int32(const Json& value) {
  return is_whole(value) && std::abs(value.get<double>()) <= std::numeric_limits<int32_t>::max();
}

int32_t int32_of(const Json& value, std::string_view name) {
  if (!is_int32(value)) refuse_type(&value, name, "an integer of at most 32 bits");
  return value.get<int32_t>();
}

float float_of(const Json& value, std::string_view name) {
  if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<float>::max()) {
    refuse_type(&value, name, "a number that fits a 32-bit float");
  }
  return value.get<float>();
}

// Unsigned seeds keep their 64 bits too.
int64_t seed_of(const Json& value) {
  if (!is_whole(value)) refuse_type(&value, "seed", "an integer of at most 64 bits");
  return value.get<int64_t>();
}

std::vector<int32_t> token_ids_of(const Json& value, std::string_view name, std::string_view wanted) {
  if (!value.is_array()) refuse_type(&value, name, wanted);
  std::vector<int32_t> ids;
  ids.reserve(value.size());
  for (const Json& id : value) {
    if (!is_int32(id) || id.get<int32_t>() < 0) refuse_type(&id, format_text("{}[{}]", name, ids.size()), "a token id");
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::vector<std::string> stops_of(const Json& value) {
  if (value.is_string()) return {value.get<std::string>()};
  if (!value.is_array()) refuse_type(&value, "stop", "a string or an array of strings");
  std::vector<std::string> stops;
  for (const Json& stop : value) stops.push_back(string_of(&stop, format_text("stop[{}]", stops.size())));
  return stops;
}

std::shared_ptr<const Json> tools_of(const Json& value) {
  if (!value.is_array()) refuse_type(&value, "tools", "an array");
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

// Each of these three returns whether the field is one of its own.

bool read_option(std::string_view name, const Json& value, Options& options) {
  if (name == "max_tokens" || name == "max_completion_tokens") {
    const int32_t count = int32_of(value, name);
    if (options.max_tokens.value_or(count) != count)
      fail("max_tokens and max_completion_tokens differ. Give one of them.");
    options.max_tokens = count;
  } else if (name == "temperature") {
    options.temperature = float_of(value, name);
  } else if (name == "top_k") {
    options.top_k = int32_of(value, name);
  } else if (name == "top_p") {
    options.top_p = float_of(value, name);
  } else if (name == "seed") {
    options.seed = seed_of(value);
  } else if (name == "stop") {
    options.stop = stops_of(value);
  } else if (name == "stop_token_ids") {
    options.stop_token_ids = token_ids_of(value, name, "an array of token ids");
  } else if (name == "ignore_eos") {
    options.ignore_eos = boolean_of(value, name);
  } else if (name == "cache_salt") {
    options.cache_salt = string_of(&value, name);
  } else {
    return false;
  }
  return true;
}

bool read_chat_field(std::string_view name, const Json& value, Request& request) {
  if (name != "tools" && name != "chat_template_kwargs" && name != "add_generation_prompt") return false;
  Chat* chat = std::get_if<Chat>(&request.prompt);
  if (chat == nullptr) fail("{} needs messages, but the request has a prompt.", name);
  if (name == "tools") chat->tools = tools_of(value);
  if (name == "chat_template_kwargs") chat->template_variables = template_variables_of(value);
  if (name == "add_generation_prompt") chat->add_generation_prompt = boolean_of(value, name);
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
    request.custom_id = std::make_shared<const Json>(value);
  } else {
    return name == "prompt" || name == "messages" ||
           std::find(harmless_fields.begin(), harmless_fields.end(), name) != harmless_fields.end();
  }
  return true;
}

void require_neutral(std::string_view name, const Json& value, const Json& body) {
  if (name == "tool_choice" && value == "none" && find_member(body, "tools") == nullptr) return;
  for (const UnsupportedField& field : unsupported_fields) {
    if (field.name != name) continue;
    if (value == parse_json(field.neutral, name)) return;
    fail("{} is not supported by this version. Leave it out, or set it to {}.", name, field.neutral);
  }
  fail("'{:.100}' is not a field of a request. Check its spelling, or leave it out.", name);
}

decltype(Request::prompt) prompt_of(const Json& body) {
  const Json* prompt = find_member(body, "prompt");
  const Json* messages = find_member(body, "messages");
  if ((prompt == nullptr) == (messages == nullptr)) {
    fail("the request has {}. Give one of them.",
         prompt == nullptr ? "neither prompt nor messages" : "both prompt and messages");
  }
  if (messages != nullptr) return Chat{.messages = std::make_shared<const Json>(normalize_messages(*messages))};
  if (prompt->is_string()) return prompt->get<std::string>();
  if (prompt->is_array() && !prompt->empty() && !prompt->front().is_number()) {
    fail("prompt must be one text or one array of token ids. Make a request for each prompt.");
  }
  return token_ids_of(*prompt, "prompt", "a string or an array of token ids");
}

}  // namespace

void check_options(const Options& options) {
  if (options.max_tokens.value_or(1) < 1) fail("max_tokens is {}, but must be at least 1.", *options.max_tokens);
  if (const float temperature = options.temperature.value_or(1); !std::isfinite(temperature) || temperature < 0) {
    fail("temperature is {}, but must be a finite number, 0 or more.", temperature);
  }
  if (options.top_k.value_or(0) < -1)
    fail("top_k is {}, but must be positive, or 0 or -1 to turn it off.", *options.top_k);
  if (const float top_p = options.top_p.value_or(1); !(top_p >= 0 && top_p <= 1)) {
    fail("top_p is {}, but must be from 0 to 1.", top_p);
  }
  if (options.stop.size() > max_stop_strings) {
    fail("stop has {} strings, but may have at most {}.", options.stop.size(), max_stop_strings);
  }
  for (const std::string& stop : options.stop) {
    if (stop.empty() || stop.size() > max_stop_string_bytes) {
      fail("a stop string has {} bytes, but must have from 1 to {}.", stop.size(), max_stop_string_bytes);
    }
    if (!jinja::is_utf8(stop)) fail("a stop string is not valid UTF-8. Convert it to UTF-8.");
  }
  if (options.stop_token_ids.size() > max_stop_token_ids) {
    fail("stop_token_ids has {} ids, but may have at most {}.", options.stop_token_ids.size(), max_stop_token_ids);
  }
  for (const int32_t id : options.stop_token_ids) {
    if (id < 0) fail("stop_token_ids has {}, but a token id cannot be negative.", id);
  }
}

Chat chat_of(std::span<const Message> messages, std::string_view template_variables) {
  Json array = Json::array();
  for (const Message& message : messages) array.push_back({{"role", message.role}, {"content", message.content}});
  Chat chat{.messages = std::make_shared<const Json>(std::move(array))};
  if (!template_variables.empty()) {
    chat.template_variables = template_variables_of(parse_json(template_variables, "chat_template_kwargs"));
  }
  return chat;
}

Request parse_request(std::string_view text, std::string_view source) {
  if (text.size() > max_request_bytes) fail("{} is longer than the limit of {} MiB.", source, max_request_bytes >> 20);
  const Json body = parse_json(text, source);
  if (!body.is_object()) refuse_type(&body, source, "a JSON object");
  Request request{.prompt = prompt_of(body)};
  for (const auto& [name, value] : body.get_ref<const Json::object_t&>()) {
    if (value.is_null() || read_option(name, value, request.options) || read_chat_field(name, value, request) ||
        read_other_field(name, value, request)) {
      continue;
    }
    require_neutral(name, value, body);
  }
  check_options(request.options);
  return request;
}

}  // namespace tessera::protocol
