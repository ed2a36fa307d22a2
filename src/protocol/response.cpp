// Builds OpenAI's response objects.
#include "protocol/response.h"

#include <ctime>
#include <random>

#include "protocol/fields.h"

namespace tessera::protocol {
namespace {

// File names and command lines may hold any bytes, and errors quote them.
std::string line_of(const Json& response) { return response.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json object_for(const Json* custom_id) {
  Json object = Json::object();
  if (custom_id != nullptr) object["custom_id"] = *custom_id;
  return object;
}

std::string fresh_id(std::string_view prefix) {
  std::random_device random;
  return format_text("{}-{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace

std::string completion_response(const Request& request, const Completion& completion, std::string_view model_name) {
  const bool is_chat = std::holds_alternative<Chat>(request.prompt);
  Json choice = {{"index", 0}};
  if (is_chat) {
    choice["message"] = {{"role", "assistant"}, {"content", completion.text}, {"refusal", nullptr}};
  } else {
    choice["text"] = completion.text;
  }
  choice["logprobs"] = nullptr;
  choice["finish_reason"] = completion.finish_reason;
  if (request.return_token_ids) choice["token_ids"] = completion.token_ids;

  Json response = object_for(request.custom_id.get());
  response["id"] = fresh_id(is_chat ? "chatcmpl" : "cmpl");
  response["object"] = is_chat ? "chat.completion" : "text_completion";
  response["created"] = std::time(nullptr);
  response["model"] = request.model.value_or(std::string(model_name));
  response["choices"].push_back(std::move(choice));
  response["usage"] = {{"prompt_tokens", completion.prompt_token_ids.size()},
                       {"completion_tokens", completion.token_ids.size()},
                       {"total_tokens", completion.prompt_token_ids.size() + completion.token_ids.size()},
                       {"prompt_tokens_details", {{"cached_tokens", completion.num_cached_tokens}}}};
  if (request.return_token_ids) response["prompt_token_ids"] = completion.prompt_token_ids;
  if (!completion.warning.empty()) response["warning"] = completion.warning;
  return line_of(response);
}

std::string error_response(std::string_view message, std::string_view request_text) {
  Json request;
  try {
    if (request_text.size() <= max_request_bytes) request = parse_json(request_text, "the request");
  } catch (const Error&) {
    request = nullptr;  // `message` already says so
  }
  Json response = object_for(find_member(request, "custom_id"));
  response["error"] = {{"message", message}, {"type", "invalid_request_error"}, {"param", nullptr}, {"code", nullptr}};
  return line_of(response);
}

std::string tokenize_response(const Request& request, const Prompter& prompter) {
  Prompt prompt = prompter.prepare(request);
  if (const auto& tokenizer = prompter.tokenizer();
      tokenizer && std::holds_alternative<std::vector<int32_t>>(request.prompt)) {
    for (const int32_t id : prompt.token_ids) {
      if (id < tokenizer->num_ids()) continue;
      fail("the prompt has the token id {}, but the tokenizer's ids are from 0 to {}.", id, tokenizer->num_ids() - 1);
    }
    prompt.text = tokenizer->decode(prompt.token_ids, false);
  }
  Json response = object_for(request.custom_id.get());
  response["text"] = std::move(prompt.text);
  response["tokens"] = prompt.token_ids;
  if (!prompt.warning.empty()) response["warning"] = prompt.warning;
  return line_of(response);
}

}  // namespace tessera::protocol
