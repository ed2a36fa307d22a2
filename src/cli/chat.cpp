// `tessera chat`: a conversation, typed at a terminal or piped in with one turn a line.
#include <future>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_editor.h"
#include "cli/line_reader.h"
#include "cli/text_model.h"

namespace tessera::cli {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view clear_command = "/clear";

class Conversation {
 public:
  Conversation(const protocol::Responder& responder, const AnswerArguments& arguments)
      : responder_(responder), arguments_(arguments) {}

  bool empty() const { return turns_.empty(); }

  // Prints the answer until it ends or `interrupted`; what was printed is kept. A turn that throws leaves no trace.
  void take_turn(const std::string& text, const std::function<bool()>& interrupted) {
    if (text == clear_command) {
      turns_.clear();
      return print_note("This is a new conversation.");
    }
    std::vector<protocol::Message> turns = turns_;
    turns.push_back({"user", text});
    protocol::Answer answer = responder_.start(chat_request(arguments_, turns));

    // A long prompt yields no text for a while, so Ctrl-C is watched for beside the printing.
    auto printing = std::async(std::launch::async, [&answer] { return print_answer(answer); });
    while (printing.wait_for(20ms) == std::future_status::timeout) {
      if (interrupted()) answer.cancel();
    }
    const protocol::Completion completion = printing.get();
    turns.push_back({"assistant", completion.choices.front().reply.content});
    turns_ = std::move(turns);
    if (filled_context(completion, arguments_.options)) {
      print_note(format_text("The conversation has filled the context. Type {} to start a new one.", clear_command));
    }
  }

 private:
  const protocol::Responder& responder_;
  const AnswerArguments& arguments_;
  std::vector<protocol::Message> turns_;
};

void converse_at_terminal(Conversation& conversation, const Engine& engine) {
  LineEditor editor;
  print_note(format_text("Ctrl-C stops an answer, {} starts a new conversation, and Ctrl-D ends.", clear_command));
  while (const std::optional<std::string> text = editor.read()) {
    try {
      conversation.take_turn(*text, [&editor] { return editor.interrupted(); });
    } catch (const Error& error) {
      engine.check_health();
      print_error(error.what());
      if (conversation.empty()) continue;
      print_note(format_text("That message was not kept. Earlier turns count towards the prompt: {} drops them.",
                             clear_command));
    }
  }
}

}  // namespace

int chat(const ModelArguments& model, const AnswerArguments& answer) {
  const File input = File::standard_input();
  TextModel text_model(model);
  text_model.require_chat_template("chat");
  const protocol::Responder& responder = text_model.load();
  Conversation conversation(responder, answer);
  if (input.is_terminal()) {
    converse_at_terminal(conversation, text_model.engine());
    return exit_success;
  }
  LineReader reader(input);
  while (const std::optional<Line> line = reader.next_nonblank()) {
    line->check_length();
    conversation.take_turn(line->text, [] { return false; });
  }
  return exit_success;
}

}  // namespace tessera::cli
