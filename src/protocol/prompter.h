// Turns a request's prompt into token ids. It needs the tokenizer's files alone: no weights or config.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "protocol/request.h"
#include "text/chat_template.h"
#include "text/reply.h"
#include "text/tokenizer.h"

namespace tessera::protocol {

struct Prompt {
  std::string text;  // as rendered; empty for a prompt given as ids
  std::vector<int32_t> token_ids;
  std::string warning;  // empty unless the chat template left a message out
};

// Immutable, and cheap to copy.
class Prompter {
 public:
  // A folder without tokenizer.json takes only prompts given as ids. `chat_template` replaces the checkpoint's own,
  // and `tool_format` the one that the template shows.
  explicit Prompter(const std::filesystem::path& folder, const std::optional<std::filesystem::path>& chat_template = {},
                    std::optional<ToolFormat> tool_format = {});

  const std::optional<Tokenizer>& tokenizer() const { return tokenizer_; }
  bool has_chat_template() const { return chat_template_.has_value(); }
  ToolFormat tool_format() const { return tool_format_; }
  // Whether the model may reason between <think> and </think>.
  bool reasons() const { return reasons_; }

  // A text that is plainly longer than `max_context` tokens is refused without being tokenized.
  std::vector<Prompt> prepare_each(const Request& request,
                                   int32_t max_context = std::numeric_limits<int32_t>::max()) const;
  // The same for a request that must have one prompt.
  Prompt prepare(const Request& request, int32_t max_context = std::numeric_limits<int32_t>::max()) const;

 private:
  Prompt prompt_of(const PromptSource& source, const Request& request, int32_t max_context) const;

  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  ToolFormat tool_format_ = ToolFormat::none;
  bool reasons_ = false;
};

}  // namespace tessera::protocol
