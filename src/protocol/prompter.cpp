// Renders and tokenizes prompts.
#include "protocol/prompter.h"

#include "base/format.h"
#include "protocol/messages.h"

namespace tessera::protocol {

Prompter::Prompter(const std::filesystem::path& folder, const std::optional<std::filesystem::path>& chat_template)
    : chat_template_(ChatTemplate::load(folder, chat_template)) {
  if (std::filesystem::exists(folder / "tokenizer.json")) tokenizer_ = Tokenizer::load(folder);
}

Prompt Prompter::prepare(const Request& request, int32_t max_context) const {
  if (const auto* ids = std::get_if<std::vector<int32_t>>(&request.prompt)) {
    if (request.add_special_tokens.value_or(false)) {
      fail("add_special_tokens does not apply to a prompt of token ids. Put the special tokens among the ids.");
    }
    return {.token_ids = *ids};
  }
  if (!tokenizer_) fail("the model has no tokenizer.json. Add one to its folder, or give the prompt as token ids.");
  const Chat* chat = std::get_if<Chat>(&request.prompt);
  if (chat != nullptr && !chat_template_) {
    fail("the model has no chat template. Give a prompt instead of messages, or pass --chat-template FILE.");
  }
  Prompt prompt =
      chat != nullptr ? render_chat(*chat, *chat_template_) : Prompt{.text = std::get<std::string>(request.prompt)};
  if (prompt.text.size() > static_cast<size_t>(max_context) * tokenizer_->max_token_bytes()) {
    fail("the prompt has {} of text, far more than the context's {} tokens. Shorten the prompt.",
         format_bytes(prompt.text.size()), max_context);
  }
  // A template prints its own special tokens.
  prompt.token_ids = tokenizer_->encode(prompt.text, request.add_special_tokens.value_or(chat == nullptr));
  return prompt;
}

}  // namespace tessera::protocol
