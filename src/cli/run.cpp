// `tessera run`: one prompt in, one streamed answer out.
#include <sstream>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/text_model.h"

namespace tessera::cli {
namespace {

// Lines are joined by line feeds, and blank ones at either end are dropped: `echo hi` gives the prompt "hi".
std::string read_prompt() {
  const File input = File::standard_input();
  if (input.is_terminal()) print_note("Type the prompt, then Ctrl-D on a line of its own.");
  LineReader reader(input);
  std::string prompt;
  size_t kept_bytes = 0;
  for (auto line = reader.next_nonblank(); line; line = reader.next()) {
    prompt += line->text;
    if (line->too_long || prompt.size() > protocol::max_request_bytes) {
      fail("the prompt on standard input is longer than the limit of {} MiB", protocol::max_request_bytes >> 20);
    }
    if (!line->is_blank()) kept_bytes = prompt.size();
    prompt += '\n';
  }
  if (kept_bytes == 0) fail("standard input held no prompt. Pass one after MODEL, or pipe one in.");
  prompt.resize(kept_bytes);
  return prompt;
}

std::vector<int32_t> token_ids_of(const std::string& prompt, std::string_view model_name) {
  std::istringstream words(prompt);
  std::vector<int32_t> ids;
  while (!(words >> std::ws).eof()) {
    if (!(words >> ids.emplace_back())) {
      fail("{} has no tokenizer.json, so the prompt must be token ids, such as '1 15 7'", model_name);
    }
    if (words.peek() == ',') words.ignore();
  }
  return ids;
}

}  // namespace

int run(const ModelArguments& model, const AnswerArguments& answer, const RunArguments& arguments) {
  const std::string prompt = arguments.prompt ? *arguments.prompt : read_prompt();
  TextModel text_model(model);
  if (answer.system) text_model.require_chat_template("--system");
  if (!answer.template_variables.empty()) text_model.require_chat_template("--chat-template-kwargs");

  protocol::Request request{.prompts = {prompt}, .options = answer.options, .model = answer.adapter};
  if (text_model.prompter().has_chat_template() && !arguments.raw) {
    request = chat_request(answer, {{"user", prompt}});
  } else if (!text_model.prompter().tokenizer()) {
    request.prompts = {token_ids_of(prompt, model.name)};
  }

  text_model.check_prompt(request);
  protocol::Answer stream = text_model.load().start(request);
  if (filled_context(print_answer(stream), answer.options)) print_note("The answer reached the end of the context.");
  text_model.report_drafts();
  return exit_success;
}

}  // namespace tessera::cli
