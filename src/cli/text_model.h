// A model that answers requests at the console.
#pragma once

#include <string_view>
#include <vector>

#include "cli/commands.h"
#include "protocol/text_model.h"

namespace tessera::cli {

class TextModel : public protocol::TextModel {
 public:
  explicit TextModel(const ModelArguments& arguments);

  // Throws an Error that says what needed one.
  void require_chat_template(std::string_view user) const;
  // Notes how speculation has fared, if there was any.
  void report_drafts() const;
};

// The request that answers `turns`, after the command line's system message.
protocol::Request chat_request(const AnswerArguments& arguments, std::vector<protocol::Message> turns);

// Writes the answer to standard output as it comes, ends the line, and reports any warning.
const protocol::Completion& print_answer(protocol::Answer& answer);

// Whether the answer was cut short by the end of the context, not by the request.
bool filled_context(const protocol::Completion& completion, const protocol::Options& options);

}  // namespace tessera::cli
