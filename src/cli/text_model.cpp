#include "cli/text_model.h"

#include <algorithm>

#include "base/format.h"
#include "checkpoint/generation_config.h"
#include "cli/console.h"
#include "cli/file.h"
#include "cli/loading.h"
#include "model/spec.h"

namespace tessera::cli {

TextModel::TextModel(const ModelArguments& arguments)
    : arguments_(arguments),
      folder_(fetch_model(arguments.name, {.weights = false})),
      max_context_(read_model_spec(folder_, {arguments.engine.quantize, arguments.engine.group_size}).max_context),
      prompter_(folder_, arguments.chat_template, arguments.tool_format) {}

void TextModel::require_chat_template(std::string_view user) const {
  if (prompter_.has_chat_template()) return;
  fail("{} needs a chat template, and {} has none. Choose an instruction-tuned model, or pass --chat-template FILE.",
       user, arguments_.name);
}

void TextModel::check_prompt(const protocol::Request& request) const {
  const size_t num_tokens = prompter_.prepare(request, max_context_).token_ids.size();
  if (num_tokens >= static_cast<size_t>(max_context_)) {
    fail("the prompt has {} tokens, but the model's context holds {}, the answer included. Shorten the prompt.",
         num_tokens, max_context_);
  }
}

const protocol::Responder& TextModel::load() {
  const GenerationConfig defaults = read_generation_config(folder_);
  EngineOptions options = arguments_.engine;
  if (const auto& tokenizer = prompter_.tokenizer()) options.num_token_ids = tokenizer->num_ids();
  engine_ = load_engine(fetch_weights(arguments_.name, folder_, options), options);
  for (const std::string& setting : defaults.unapplied) {
    print_note(format_text("warning: the model asks for {}, which this version does not apply", setting));
  }
  std::vector<std::string> adapters(options.adapters.size());
  std::ranges::transform(options.adapters, adapters.begin(), &AdapterOption::name);
  return responder_.emplace(*engine_, prompter_, defaults, std::move(adapters));
}

void TextModel::report_drafts() const {
  const EngineStatistics statistics = engine_->statistics();
  if (statistics.num_draft_tokens == 0 && arguments_.engine.draft.empty()) return;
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
