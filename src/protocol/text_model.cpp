// The one way in which the command line, the server and both libraries load a model for text.
#include "protocol/text_model.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "checkpoint/generation_config.h"
#include "engine/loading.h"
#include "model/spec.h"

namespace tessera::protocol {

TextModel::TextModel(std::string name, EngineOptions options, const std::optional<std::filesystem::path>& chat_template,
                     std::optional<ToolFormat> tool_format)
    : name_(std::move(name)),
      options_(std::move(options)),
      folder_(loading::fetch(name_, {.weights = false}, options_)),
      max_context_(read_model_spec(folder_, {options_.quantize, options_.group_size}).max_context),
      prompter_(folder_, chat_template, tool_format) {}

void TextModel::check_prompt(const Request& request) const {
  const size_t num_tokens = prompter_.prepare(request, max_context_).token_ids.size();
  if (num_tokens >= static_cast<size_t>(max_context_)) {
    fail("the prompt has {} tokens, but the model's context holds {}, the answer included. Shorten the prompt.",
         num_tokens, max_context_);
  }
}

const Responder& TextModel::load() {
  const GenerationConfig defaults = read_generation_config(folder_);
  if (const auto& tokenizer = prompter_.tokenizer(); tokenizer && !options_.num_token_ids) {
    options_.num_token_ids = tokenizer->num_ids();
  }
  engine_ = std::make_unique<Engine>(loading::fetch_weights(name_, folder_, options_), options_);
  for (const std::string& setting : defaults.unapplied) {
    options_.logger.log(LogLevel::warning,
                        format_text("the model asks for {}, which this version does not apply", setting));
  }
  std::vector<std::string> adapters(options_.adapters.size());
  std::ranges::transform(options_.adapters, adapters.begin(), &AdapterOption::name);
  return responder_.emplace(*engine_, prompter_, defaults, std::move(adapters));
}

}  // namespace tessera::protocol
