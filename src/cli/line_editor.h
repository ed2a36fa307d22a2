// Reads lines from the terminal with editing and history, and catches Ctrl-C for as long as it lives.
#pragma once

#include <csignal>
#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

namespace tessera::cli {

// There can be only one, as there is one terminal.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // The next line that is not blank; nothing after Ctrl-D. Ctrl-C discards what was typed.
  std::optional<std::string> read();

  // Whether Ctrl-C was pressed since `read` returned.
  bool interrupted() const;

 private:
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
  struct sigaction previous_action_{};
};

}  // namespace tessera::cli
