#include "cli/line_editor.h"

#include <histedit.h>

#include <atomic>
#include <clocale>
#include <cstdio>
#include <new>

#include "cli/console.h"

namespace tessera::cli {
namespace {

// A signal handler can reach nothing else.
std::atomic<bool> ctrl_c_pressed = false;

const char* prompt(EditLine* /*editor*/) { return "> "; }

EditLine* open_editor() {
  // Models take UTF-8 whatever the user's locale, and in the C locale libedit would drop all but ASCII.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  return el_init("tessera", stdin, stderr, stderr);
}

}  // namespace

LineEditor::LineEditor() : history_(history_init(), history_end), editor_(open_editor(), el_end) {
  if (!history_ || !editor_) throw std::bad_alloc();
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, 1000);
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_PROMPT, prompt);
  el_set(editor_.get(), EL_SIGNAL, 1);  // restores the terminal around Ctrl-Z, and follows its size

  // Without SA_RESTART, so that the editor's read returns.
  struct sigaction action{};
  action.sa_handler = [](int) { ctrl_c_pressed = true; };
  sigaction(SIGINT, &action, &previous_action_);
}

LineEditor::~LineEditor() { sigaction(SIGINT, &previous_action_, nullptr); }

std::optional<std::string> LineEditor::read() {
  for (;;) {
    ctrl_c_pressed = false;
    int count = 0;
    const char* typed = el_gets(editor_.get(), &count);
    if (typed == nullptr) {
      print_note("");
      if (ctrl_c_pressed) continue;
      return std::nullopt;
    }
    std::string line = typed;
    if (line.find_first_not_of(" \t\r\n") == std::string::npos) continue;
    line.resize(line.find_last_not_of("\r\n") + 1);
    HistEvent event;
    history(history_.get(), &event, H_ENTER, line.c_str());
    ctrl_c_pressed = false;
    return line;
  }
}

bool LineEditor::interrupted() const { return ctrl_c_pressed; }

}  // namespace tessera::cli
