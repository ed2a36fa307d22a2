// `tessera tokenize`: shows what a model would be given for each request.
#include "base/format.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/loading.h"
#include "cli/tally.h"
#include "protocol/prompter.h"
#include "protocol/response.h"

namespace tessera::cli {

int tokenize(const ModelArguments& model) {
  const File input = File::standard_input();
  const File output = File::standard_output();
  const std::filesystem::path folder = fetch_model(model.name, {.config = false, .weights = false});
  const protocol::Prompter prompter(folder, model.chat_template);
  if (!prompter.tokenizer()) fail("{} has no tokenizer.json, which `tokenize` needs", model.name);
  if (input.is_terminal()) print_note(R"(Type one request a line, such as {"prompt": "Hello"}. Ctrl-D ends.)");

  Tally tally;
  LineReader reader(input);
  while (const std::optional<Line> line = reader.next_nonblank()) {
    std::string response;
    try {
      response = protocol::tokenize_response(line->request(), prompter);
      tally.add_success();
    } catch (const Error& error) {
      response = protocol::error_response(protocol::failure_of(error), line->text);
      tally.add_error(line->number, error.what());
    }
    output.write(response + '\n');
  }
  return tally.conclude();
}

}  // namespace tessera::cli
