// Renders and tokenizes prompts.
#include "protocol/prompter.h"

#include "base/format.h"
#include "protocol/failure.h"
#include "protocol/messages.h"
#include "text/reply_syntax.h"

namespace tessera::protocol {

Prompter::Prompter(const std::filesystem::path& folder, const std::optional<std::filesystem::path>& chat_template,
                   std::optional<ToolFormat> tool_format)
    : chat_template_(ChatTemplate::load(folder, chat_template)) {
  if (std::filesystem::exists(folder / "tokenizer.json")) tokenizer_ = Tokenizer::load(folder);
  if (!chat_template_) return;
  tool_format_ = tool_format.value_or(tool_format_of(*chat_template_));
  reasons_ = chat_template_->mentions(reasoning_start) || chat_template_->mentions(reasoning_end);
}

std::vector<Prompt> Prompter::prepare_each(const Request& request, int32_t max_context) const {
  std::vector<Prompt> prompts;
  prompts.reserve(request.prompts.size());
  for (const PromptSource& source : request.prompts) prompts.push_back(prompt_of(source, request, max_context));
  return prompts;
}

Prompt Prompter::prepare(const Request& request, int32_t max_context) const {
  if (request.prompts.size() != 1) refuse("prompt", "only one prompt can be given here. Make a request for each.");
  return prompt_of(request.prompts.front(), request, max_context);
}

Prompt Prompter::prompt_of(const PromptSource& source, const Request& request, int32_t max_context) const {
  if (const auto* ids = std::get_if<std::vector<int32_t>>(&source)) {
    if (request.add_special_tokens.value_or(false)) {
      fail("add_special_tokens does not apply to a prompt of token ids. Put the special tokens among the ids.");
    }
    return {.token_ids = *ids};
  }
  if (!tokenizer_) fail("the model has no tokenizer.json. Add one to its folder, or give the prompt as token ids.");
  const Chat* chat = std::get_if<Chat>(&source);
  if (chat != nullptr && !chat_template_) {
    fail("the model has no chat template. Give a prompt instead of messages, or pass --chat-template FILE.");
  }
  Prompt prompt = chat != nullptr ? render_chat(*chat, *chat_template_) : Prompt{.text = std::get<std::string>(source)};
  if (prompt.text.size() > static_cast<size_t>(max_context) * tokenizer_->max_token_bytes()) {
    const std::string details = format_text("the prompt has {} of text, far more than that. Shorten the prompt.",
                                            format_bytes(prompt.text.size()));
    throw RequestError(overflow_failure(max_context, details, chat != nullptr));
  }
  // A template prints its own special tokens.
  prompt.token_ids = tokenizer_->encode(prompt.text, request.add_special_tokens.value_or(chat == nullptr));
  return prompt;
}

}  // namespace tessera::protocol
