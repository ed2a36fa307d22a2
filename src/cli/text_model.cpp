#include "cli/text_model.h"

#include <algorithm>

#include "base/format.h"
#include "cli/console.h"
#include "cli/file.h"
#include "cli/loading.h"

namespace tessera::cli {

TextModel::TextModel(const ModelArguments& arguments)
    : protocol::TextModel(arguments.name, on_console(arguments.engine), arguments.chat_template,
                          arguments.tool_format) {}

void TextModel::require_chat_template(std::string_view user) const {
  if (prompter().has_chat_template()) return;
  fail("{} needs a chat template, and {} has none. Choose an instruction-tuned model, or pass --chat-template FILE.",
       user, name());
}

void TextModel::report_drafts() const {
  const EngineStatistics statistics = engine().statistics();
  if (statistics.num_draft_tokens == 0 && engine().options().draft.empty()) return;
  print_note(format_text("Accepted {} of {} draft tokens ({}%), and generated {} tokens in {} steps",
                         statistics.num_accepted_draft_tokens, statistics.num_draft_tokens,
                         100 * statistics.num_accepted_draft_tokens / std::max<int64_t>(statistics.num_draft_tokens, 1),
                         statistics.num_generated_tokens, statistics.num_steps));
}

protocol::Request chat_request(const AnswerArguments& arguments, std::vector<protocol::Message> turns) {
  if (arguments.system) turns.insert(turns.begin(), {"system", *arguments.system});
  return {.prompts = {protocol::chat_of(turns, arguments.template_variables)},
          .options = arguments.options,
          .model = arguments.adapter};
}

const protocol::Completion& print_answer(protocol::Answer& answer) {
  const File output = File::standard_output();
  while (const std::optional<std::string> piece = answer.next()) output.write(*piece);
  output.write("\n");
  const protocol::Completion& completion = answer.wait();
  if (!completion.warning.empty()) print_note(format_text("warning: {}", completion.warning));
  return completion;
}

bool filled_context(const protocol::Completion& completion, const protocol::Options& options) {
  const protocol::Choice& choice = completion.choices.front();
  return choice.finish_reason == "length" && std::ssize(choice.token_ids) != options.max_tokens;
}

}  // namespace tessera::cli
