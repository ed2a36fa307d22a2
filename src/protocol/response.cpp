// Builds OpenAI's response objects and their chunks.
#include "protocol/response.h"

#include <algorithm>
#include <ctime>
#include <random>
#include <span>
#include <utility>

#include "base/random.h"
#include "protocol/fields.h"
#include "text/detokenizer.h"
#include "text/jinja/strings.h"

namespace tessera::protocol {
namespace {

using Reports = std::span<const TokenReport>;

constexpr size_t max_listed_tokens = 1024;

// File names and command lines may hold any bytes, and errors quote them.
std::string line_of(const Json& response) { return response.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json object_for(const Json* custom_id) {
  Json object = Json::object();
  if (custom_id != nullptr) object["custom_id"] = *custom_id;
  return object;
}

Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

uint64_t fresh_nonce() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>()(random);
}

// Nine letters and digits: Mistral's templates refuse any other id when the client sends the call back.
std::string call_id(uint64_t bits) {
  constexpr std::string_view alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  std::string id;
  for (; id.size() < 9; bits /= alphabet.size()) id += alphabet[bits % alphabet.size()];
  return id;
}

// The part of a growing text that has not been sent.
std::string unsent(const std::string& text, size_t& num_sent) {
  return text.substr(std::exchange(num_sent, text.size()));
}

Reports echoed_of(const Choice& choice, const Options& options) {
  return options.echo && options.logprobs ? Reports(choice.prompt_logprobs) : Reports();
}

Json usage_of(const Completion& completion) {
  size_t num_prompt_tokens = 0;
  size_t num_generated = 0;
  for (const auto& prompt : completion.prompts) num_prompt_tokens += prompt.size();
  for (const Choice& choice : completion.choices) num_generated += choice.token_ids.size();
  Json usage;
  usage["prompt_tokens"] = num_prompt_tokens;
  usage["completion_tokens"] = num_generated;
  usage["total_tokens"] = num_prompt_tokens + num_generated;
  usage["prompt_tokens_details"]["cached_tokens"] = completion.num_cached_tokens;
  return usage;
}

// Writes log-probabilities in each of their three forms, with up to `num_top` alternatives.
class LogprobWriter {
 public:
  LogprobWriter(const std::optional<Tokenizer>& tokenizer, int32_t num_top)
      : tokenizer_(tokenizer), num_top_(num_top) {}

  Json for_chat(Reports reports) const {
    Json content = Json::array();
    for (const TokenReport& report : reports) {
      Json entry = chat_entry(report.id, *report.logprob);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const ScoredToken& other : top_of(report)) top.push_back(chat_entry(other.token, other.logprob));
      content.push_back(std::move(entry));
    }
    Json logprobs;
    logprobs["content"] = std::move(content);
    logprobs["refusal"] = nullptr;
    return logprobs;
  }

  // The token itself is always among its alternatives.
  Json for_completion(Reports echoed, Reports generated) const {
    Json logprobs;
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) logprobs[key] = Json::array();
    for (const Reports reports : {echoed, generated}) {
      for (const TokenReport& report : reports) {
        const std::string token = text_of(bytes_of(report.id));
        Json top;
        for (const ScoredToken& other : top_of(report)) top.emplace(text_of(bytes_of(other.token)), other.logprob);
        if (report.logprob) top.emplace(token, *report.logprob);
        logprobs["tokens"].push_back(token);
        logprobs["token_logprobs"].push_back(report.logprob ? Json(*report.logprob) : Json());
        logprobs["top_logprobs"].push_back(std::move(top));
        logprobs["text_offset"].push_back(report.text_offset);
      }
    }
    return logprobs;
  }

  // vLLM's form: an object for each token, by id, with the token itself first.
  Json for_prompt(Reports reports) const {
    Json list = Json::array();
    for (const TokenReport& report : reports) {
      Json entries;
      const auto add = [&](int32_t id, float logprob, Json rank) {
        Json& entry = entries[std::to_string(id)];
        entry["logprob"] = logprob;
        entry["rank"] = std::move(rank);
        entry["decoded_token"] = text_of(bytes_of(id));
      };
      if (report.logprob) add(report.id, *report.logprob, nullptr);
      int rank = 0;
      for (const ScoredToken& other : top_of(report)) add(other.token, other.logprob, ++rank);
      list.push_back(std::move(entries));
    }
    return list;
  }

 private:
  std::span<const ScoredToken> top_of(const TokenReport& report) const {
    return std::span(report.top).first(std::min(report.top.size(), num_top_));
  }

  std::string bytes_of(int32_t id) const {
    return tokenizer_ ? Detokenizer::bytes_of(*tokenizer_, id) : std::to_string(id);
  }

  // Part of a character is written as OpenAI writes it, so that two such tokens stay distinct.
  static std::string text_of(const std::string& bytes) {
    if (jinja::is_utf8(bytes)) return bytes;
    std::string text = "bytes:";
    for (const char byte : bytes) text += format_text("\\x{:02x}", static_cast<unsigned char>(byte));
    return text;
  }

  Json chat_entry(int32_t id, float logprob) const {
    const std::string bytes = bytes_of(id);
    Json entry;
    entry["token"] = text_of(bytes);
    entry["logprob"] = logprob;
    entry["bytes"] = std::vector<unsigned char>(bytes.begin(), bytes.end());
    return entry;
  }

  const std::optional<Tokenizer>& tokenizer_;
  size_t num_top_;
};

// An element of `choices`, so far with no tokens and no end.
Json piece_of(size_t index, const char* key, Json value) {
  Json piece;
  piece["index"] = index;
  piece[key] = std::move(value);
  piece["logprobs"] = nullptr;
  piece["finish_reason"] = nullptr;
  return piece;
}

void add_ending(const Choice& choice, const Options& options, Json& piece) {
  piece["finish_reason"] = choice.finish_reason;
  if (choice.beam_score) piece["beam_score"] = *choice.beam_score;
  if (!options.logprobs) return;
  double sum = 0;
  for (const TokenReport& report : choice.logprobs) sum += report.logprob.value_or(0);
  piece["cumulative_logprob"] = sum;
}

// Clients differ in which of the two names they read.
void set_reasoning(const std::string& text, Json& message) {
  message["reasoning"] = text;
  message["reasoning_content"] = text;
}

Json assistant_message(Json content) {
  Json message;
  message["role"] = "assistant";
  message["content"] = std::move(content);
  message["refusal"] = nullptr;
  return message;
}

const Tokenizer& tokenizer_of(const Prompter& prompter) {
  if (!prompter.tokenizer()) fail("the model has no tokenizer.json. Add one to its folder.");
  return *prompter.tokenizer();
}

std::string text_of(const std::vector<int32_t>& ids, std::string_view name, const Tokenizer& tokenizer) {
  for (const int32_t id : ids) {
    if (id < tokenizer.num_ids()) continue;
    refuse(name, "{} has the token id {}, but the tokenizer's ids are from 0 to {}.", name, id,
           tokenizer.num_ids() - 1);
  }
  return tokenizer.decode(ids, false);
}

}  // namespace

ResponseWriter::ResponseWriter(const Request& request, const std::optional<Tokenizer>& tokenizer)
    : request_(request), tokenizer_(tokenizer), nonce_(fresh_nonce()), created_(std::time(nullptr)) {}

Json ResponseWriter::envelope(std::string_view model_name, bool is_chunk) const {
  const bool is_chat = request_.chat() != nullptr;
  Json response = object_for(request_.custom_id.get());
  response["id"] = format_text("{}-{:016x}{:08x}", is_chat ? "chatcmpl" : "cmpl", nonce_, created_);
  response["object"] = !is_chat ? "text_completion" : is_chunk ? "chat.completion.chunk" : "chat.completion";
  response["created"] = created_;
  response["model"] = request_.model ? *request_.model : model_name;
  response["choices"] = Json::array();
  return response;
}

Json ResponseWriter::tool_call(const ToolCall& call, size_t index, size_t call_index) const {
  Json object;
  object["id"] = call_id(random_bits(nonce_, index, call_index));
  object["type"] = "function";
  object["function"]["name"] = call.name;
  object["function"]["arguments"] = call.arguments;
  return object;
}

Json ResponseWriter::message(const Reply& reply, size_t index) const {
  Json message = assistant_message(reply.tool_calls.empty() ? Json(reply.content) : or_null(reply.content));
  if (!reply.reasoning.empty()) set_reasoning(reply.reasoning, message);
  for (size_t i = 0; i < reply.tool_calls.size(); ++i) {
    message["tool_calls"].push_back(tool_call(reply.tool_calls[i], index, i));
  }
  return message;
}

// Each has one kind of news, and a call's name comes before its arguments, since clients read no more than that.
std::vector<Json> ResponseWriter::new_deltas(const Reply& reply, size_t index, Cursor& cursor) const {
  std::vector<Json> deltas;
  if (!cursor.opened) deltas.push_back(assistant_message(""));
  if (const std::string text = unsent(reply.reasoning, cursor.reasoning_bytes); !text.empty()) {
    set_reasoning(text, deltas.emplace_back());
  }
  if (const std::string text = unsent(reply.content, cursor.content_bytes); !text.empty()) {
    deltas.emplace_back()["content"] = text;
  }
  for (size_t i = std::max<size_t>(cursor.num_calls, 1) - 1; i < reply.tool_calls.size(); ++i) {
    const auto add = [&](Json call) {
      call["index"] = i;
      deltas.emplace_back()["tool_calls"].push_back(std::move(call));
    };
    if (i == cursor.num_calls) {
      add(tool_call({.name = reply.tool_calls[i].name}, index, i));
      ++cursor.num_calls;
      cursor.argument_bytes = 0;
    }
    if (const std::string text = unsent(reply.tool_calls[i].arguments, cursor.argument_bytes); !text.empty()) {
      Json call;
      call["function"]["arguments"] = text;
      add(std::move(call));
    }
  }
  return deltas;
}

std::vector<Json> ResponseWriter::new_pieces(const Choice& choice, size_t index, Cursor& cursor) {
  const bool is_chat = request_.chat() != nullptr;
  const size_t num_tokens = std::min(num_unlisted(choice, cursor), allowance_);
  const bool is_over = !choice.finish_reason.empty() && num_tokens == num_unlisted(choice, cursor);
  allowance_ -= num_tokens;
  std::vector<Json> pieces;
  if (is_chat) {
    for (Json& delta : new_deltas(choice.reply, index, cursor)) {
      pieces.push_back(piece_of(index, "delta", std::move(delta)));
    }
    const bool has_only_role = pieces.size() == (cursor.opened ? 0 : 1);
    if (has_only_role && num_tokens > 0) pieces.push_back(piece_of(index, "delta", Json::object()));
  } else if (const std::string text = unsent(choice.reply.content, cursor.content_bytes);
             !text.empty() || num_tokens > 0 || is_over) {
    pieces.push_back(piece_of(index, "text", text));
  }
  if (num_tokens > 0) add_tokens(choice, num_tokens, cursor, pieces.back());
  if (is_over) {
    if (is_chat) pieces.push_back(piece_of(index, "delta", Json::object()));
    add_ending(choice, request_.options, pieces.back());
    cursor.closed = true;
  }
  return pieces;
}

size_t ResponseWriter::num_unlisted(const Choice& choice, const Cursor& cursor) const {
  if (!request_.options.logprobs && !request_.return_token_ids) return 0;
  return echoed_of(choice, request_.options).size() + choice.token_ids.size() - cursor.num_listed;
}

// Lists the next `count` tokens.
void ResponseWriter::add_tokens(const Choice& choice, size_t count, Cursor& cursor, Json& piece) const {
  const Reports prompt = echoed_of(choice, request_.options);
  Reports echoed = prompt.subspan(std::min(cursor.num_listed, prompt.size()));
  echoed = echoed.first(std::min(count, echoed.size()));
  const size_t first = cursor.num_listed - std::min(cursor.num_listed, prompt.size());
  const auto ids = std::span(choice.token_ids).subspan(first, count - echoed.size());
  cursor.num_listed += count;
  if (const auto& num_top = request_.options.logprobs) {
    const LogprobWriter writer(tokenizer_, *num_top);
    const Reports generated = Reports(choice.logprobs).subspan(first, ids.size());
    piece["logprobs"] = request_.chat() ? writer.for_chat(generated) : writer.for_completion(echoed, generated);
  }
  if (request_.return_token_ids) piece["token_ids"] = std::vector(ids.begin(), ids.end());
}

// What is said of a choice's prompt, once: by the response, or by the choice where that is vLLM's way or prompts
// differ.
void ResponseWriter::add_prompt(const Completion& completion, size_t index, Json& response, Json& piece) const {
  if (request_.return_token_ids && completion.prompts.size() > 1) {
    piece["prompt_token_ids"] = completion.prompts[index / request_.options.n];
  } else if (request_.return_token_ids && index == 0) {
    response["prompt_token_ids"] = completion.prompts.front();
  }
  if (const auto& num_top = request_.options.prompt_logprobs; num_top && (index == 0 || !request_.chat())) {
    (request_.chat() ? response : piece)["prompt_logprobs"] =
        LogprobWriter(tokenizer_, *num_top).for_prompt(completion.choices[index].prompt_logprobs);
  }
  if (index == 0 && !completion.warning.empty()) response["warning"] = completion.warning;
}

std::string ResponseWriter::whole(const Completion& completion, std::string_view model_name) const {
  Json response = envelope(model_name, false);
  response["usage"] = usage_of(completion);
  for (size_t i = 0; i < completion.choices.size(); ++i) {
    const Choice& choice = completion.choices[i];
    Json piece =
        request_.chat() ? piece_of(i, "message", message(choice.reply, i)) : piece_of(i, "text", choice.reply.content);
    add_ending(choice, request_.options, piece);
    Cursor cursor;
    add_tokens(choice, num_unlisted(choice, cursor), cursor, piece);
    add_prompt(completion, i, response, piece);
    response["choices"].push_back(std::move(piece));
  }
  return line_of(response);
}

std::vector<std::string> ResponseWriter::chunks(const Completion& completion, std::string_view model_name) {
  std::vector<std::string> lines;
  cursors_.resize(completion.choices.size());
  allowance_ = max_listed_tokens;
  if (num_closed_ == cursors_.size()) return lines;
  for (size_t i = 0; i < cursors_.size(); ++i) {
    const Choice& choice = completion.choices[i];
    Cursor& cursor = cursors_[i];
    if (cursor.closed || (choice.token_ids.empty() && choice.finish_reason.empty())) continue;
    for (Json& piece : new_pieces(choice, i, cursor)) {
      Json chunk = envelope(model_name, true);
      if (request_.include_usage) chunk["usage"] = request_.continuous_usage ? usage_of(completion) : Json();
      if (!std::exchange(cursor.opened, true)) add_prompt(completion, i, chunk, piece);
      chunk["choices"].push_back(std::move(piece));
      lines.push_back(line_of(chunk));
    }
    if (cursor.closed) ++num_closed_;
  }
  if (num_closed_ == cursors_.size() && request_.include_usage) {
    Json chunk = envelope(model_name, true);
    chunk["usage"] = usage_of(completion);
    lines.push_back(line_of(chunk));
  }
  return lines;
}

std::string error_response(const Failure& failure, std::string_view request_text) {
  Json request;
  try {
    if (!request_text.empty()) request = parse_body(request_text, "the request");
  } catch (const Error&) {
    request = nullptr;  // `failure` already says so
  }
  Json response = object_for(find_member(request, "custom_id"));
  Json& error = response["error"];
  error["message"] = failure.message;
  error["type"] = failure.type;
  error["param"] = or_null(failure.param);
  error["code"] = or_null(failure.code);
  return line_of(response);
}

std::string tokenize_response(const Request& request, const Prompter& prompter, std::optional<int32_t> max_model_len) {
  Prompt prompt = prompter.prepare(request);
  if (std::holds_alternative<std::vector<int32_t>>(request.prompts.front())) {
    prompt.text = text_of(prompt.token_ids, "prompt", tokenizer_of(prompter));
  }
  Json response = object_for(request.custom_id.get());
  response["text"] = std::move(prompt.text);
  response["tokens"] = prompt.token_ids;
  if (max_model_len) {
    response["count"] = prompt.token_ids.size();
    response["max_model_len"] = *max_model_len;
  }
  if (!prompt.warning.empty()) response["warning"] = prompt.warning;
  return line_of(response);
}

std::string detokenize_response(std::string_view request_text, const Prompter& prompter,
                                const std::function<void(std::string_view)>& check_model) {
  const Json body = parse_body(request_text, "the request");
  if (const Json* model = find_member(body, "model"); model != nullptr && check_model) {
    check_model(blaming("model", [&] { return string_of(model, "model"); }));
  }
  const std::vector<int32_t> ids = blaming("tokens", [&] {
    const Json* tokens = find_member(body, "tokens");
    if (tokens == nullptr) refuse_type(tokens, "tokens", "an array of token ids");
    return token_ids_of(*tokens, "tokens", "an array of token ids");
  });
  Json response;
  response["prompt"] = text_of(ids, "tokens", tokenizer_of(prompter));
  return line_of(response);
}

}  // namespace tessera::protocol
