// `tessera serve`: hands the server a way to load the model.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/text_model.h"

namespace tessera::cli {

int serve(const ModelArguments& model, server::Options options) {
  if (options.model_name.empty()) options.model_name = model.name;
  std::optional<TextModel> text_model;
  const auto load = [&] {
    const protocol::Responder& responder = text_model.emplace(model).load();
    return server::Model{text_model->engine(), responder};
  };
  server::serve(options, load, print_note);
}

}  // namespace tessera::cli
