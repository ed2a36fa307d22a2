// The JSON objects that answer a request, each as one line without its line ending.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/completion.h"
#include "protocol/failure.h"
#include "protocol/prompter.h"
#include "protocol/request.h"

namespace tessera::protocol {

// Writes one request's response, whole or as chunks. The chunks join to the whole.
class ResponseWriter {
 public:
  // Both must outlive this.
  ResponseWriter(const Request& request, const std::optional<Tokenizer>& tokenizer);

  // OpenAI's chat.completion for a chat, else its text_completion.
  std::string whole(const Completion& completion, std::string_view model_name) const;

  // The chunks for what `completion` has gained since the last call. They list the ids and log-probabilities of at most
  // 1,024 tokens, so that no call is long.
  std::vector<std::string> chunks(const Completion& completion, std::string_view model_name);
  // Whether the last call reached that limit, and may have left some.
  bool is_behind() const { return allowance_ == 0; }

 private:
  // How much of a choice has been written.
  struct Cursor {
    bool opened = false;
    bool closed = false;
    size_t reasoning_bytes = 0;
    size_t content_bytes = 0;
    size_t num_calls = 0;
    size_t argument_bytes = 0;  // of the last of those calls
    size_t num_listed = 0;      // tokens, those of an echoed prompt first
  };

  Json envelope(std::string_view model_name, bool is_chunk) const;
  Json message(const Reply& reply, size_t index) const;
  Json tool_call(const ToolCall& call, size_t index, size_t call_index) const;
  std::vector<Json> new_deltas(const Reply& reply, size_t index, Cursor& cursor) const;
  std::vector<Json> new_pieces(const Choice& choice, size_t index, Cursor& cursor);
  size_t num_unlisted(const Choice& choice, const Cursor& cursor) const;
  void add_tokens(const Choice& choice, size_t count, Cursor& cursor, Json& piece) const;
  void add_prompt(const Completion& completion, size_t index, Json& response, Json& piece) const;

  const Request& request_;
  const std::optional<Tokenizer>& tokenizer_;
  uint64_t nonce_;  // the ids of the response and its tool calls come from it
  int64_t created_;
  std::vector<Cursor> cursors_;
  size_t num_closed_ = 0;
  size_t allowance_ = 1;  // tokens that this call of `chunks` may still list
};

// {"error": {...}}, with the custom_id of `request_text` if that much of it can be read.
std::string error_response(const Failure& failure, std::string_view request_text = {});

// {"text": ..., "tokens": [...]}, with the request's custom_id. Given the context's length, as the server's route is,
// it also has "count" and "max_model_len".
std::string tokenize_response(const Request& request, const Prompter& prompter,
                              std::optional<int32_t> max_model_len = {});

// {"prompt": ...} for the request {"tokens": [...]}. Throws Error for a bad one. `check_model` is given its `model`.
std::string detokenize_response(std::string_view request_text, const Prompter& prompter,
                                const std::function<void(std::string_view)>& check_model = {});

}  // namespace tessera::protocol
