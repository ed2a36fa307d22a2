// One request, as every front end states it: read from JSON, or filled in from a command line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json.h"
#include "protocol/options.h"

namespace tessera::protocol {

inline constexpr size_t max_request_bytes = size_t{32} << 20;
inline constexpr size_t max_request_choices = 1024;           // prompts times n
inline constexpr size_t max_choice_values = size_t{1} << 25;  // of biases, drafts and their logits, times the choices
inline constexpr size_t max_tools = 512;

enum class ToolChoice : uint8_t { automatic, none, required, named };

// What a chat template is given, and what the answer may do with its tools.
struct Chat {
  std::shared_ptr<const Json> messages;            // objects, each with a role and a content that are strings
  std::shared_ptr<const Json> tools;               // may be null
  std::shared_ptr<const Json> template_variables;  // may be null
  bool add_generation_prompt = true;
  std::optional<std::string> reasoning_effort;
  ToolChoice tool_choice = ToolChoice::automatic;
  std::string chosen_tool;  // for ToolChoice::named
  bool parallel_tool_calls = true;
  bool parse_reply = true;  // if not, reasoning stays in the content as the model wrote it

  bool must_call() const { return tool_choice == ToolChoice::required || tool_choice == ToolChoice::named; }
};

struct Message {
  std::string role;
  std::string content;
};

// A chat for a terminal, whose reply is not parsed. `template_variables` is the text of a JSON object, or empty.
Chat chat_of(std::span<const Message> messages, std::string_view template_variables = {});

// From response_format or structured_outputs.
struct OutputFormat {
  enum class Kind : uint8_t { json_object, json_schema, regex, choice, grammar };

  Kind kind = Kind::json_object;
  std::string text;  // the schema, the regular expression or the grammar
  std::vector<std::string> choices;
  std::string field;  // which of the two asked for it
};

using PromptSource = std::variant<std::string, std::vector<int32_t>, Chat>;

struct Request {
  std::vector<PromptSource> prompts;  // one chat, or one or more of the other kinds
  Options options;
  std::optional<OutputFormat> format;
  std::optional<bool> add_special_tokens;  // by default a text gets them and a chat does not
  bool return_token_ids = false;
  bool generation_logits = false;  // these two fill the Completion. JSON can neither ask for them nor carry them
  bool context_logits = false;
  bool stream = false;
  bool include_usage = false;               // in a last chunk of the stream
  bool continuous_usage = false;            // and in every other chunk
  std::optional<std::string> model;         // repeated in the response; an adapter's name chooses it
  std::shared_ptr<const Json> custom_id;    // repeated too; may be null
  std::vector<std::string> unknown_fields;  // ignored; each name is cut to 100 bytes

  // Null for a completion.
  const Chat* chat() const { return prompts.empty() ? nullptr : std::get_if<Chat>(&prompts.front()); }
  // Whether a grammar decides where the answer ends.
  bool is_constrained() const { return format || (chat() != nullptr && chat()->must_call()); }
};

// Where a request came from. A line of a file has a prompt or messages, and may have no unknown field; the
// library's requests are the same, but may stream. The server's routes list theirs in `unknown_fields`; `tokenize`
// takes a prompt or messages.
enum class Route : uint8_t { line, library, chat, completions, tokenize };

// Reads one JSON object. `source` names the text in errors: "line 7".
Request parse_request(std::string_view text, std::string_view source, Route route = Route::line);

}  // namespace tessera::protocol
