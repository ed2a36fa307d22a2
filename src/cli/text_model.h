// A model that answers requests. All but its weights open first, so that bad input is refused before they download.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "cli/commands.h"
#include "engine/engine.h"
#include "protocol/prompter.h"
#include "protocol/responder.h"

namespace tessera::cli {

class TextModel {
 public:
  explicit TextModel(const ModelArguments& arguments);

  const protocol::Prompter& prompter() const { return prompter_; }
  // Throws an Error that says what needed one.
  void require_chat_template(std::string_view user) const;
  // Throws an Error for a prompt that cannot be rendered or tokenized, or that no engine flags would make fit.
  void check_prompt(const protocol::Request& request) const;

  // Loads the weights, once. The model must outlive the answers.
  const protocol::Responder& load();
  const Engine& engine() const { return *engine_; }
  // Notes how speculation has fared, if there was any.
  void report_drafts() const;

 private:
  ModelArguments arguments_;
  std::filesystem::path folder_;
  int32_t max_context_;  // the model's own. Read first, so that a folder that is no model is reported as such
  protocol::Prompter prompter_;
  std::unique_ptr<Engine> engine_;
  std::optional<protocol::Responder> responder_;
};

// The request that answers `turns`, after the command line's system message.
protocol::Request chat_request(const AnswerArguments& arguments, std::vector<protocol::Message> turns);

// Writes the answer to standard output as it comes, ends the line, and reports any warning.
const protocol::Completion& print_answer(protocol::Answer& answer);

// Whether the answer was cut short by the end of the context, not by the request.
bool filled_context(const protocol::Completion& completion, const protocol::Options& options);

}  // namespace tessera::cli
