#include "cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "base/format.h"
#include "tessera/logger.h"

namespace tessera::cli {
namespace {

using namespace std::chrono_literals;

void print(const std::string& text) { std::fputs(text.c_str(), stderr); }

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void print_note(std::string_view text) { Logger{LogLevel::info}.log(LogLevel::info, text); }

void print_error(std::string_view message) { Logger().log(LogLevel::error, message); }

std::string_view without_full_stop(std::string_view message) {
  return message.ends_with('.') ? message.substr(0, message.size() - 1) : message;
}

ProgressBar::ProgressBar() : on_terminal_(isatty(STDERR_FILENO) != 0), shown_at_(std::chrono::steady_clock::now()) {}

ProgressBar::~ProgressBar() {
  if (line_open_) print("\n");
}

void ProgressBar::update(std::string_view label, int64_t done_bytes, int64_t total_bytes) {
  const bool finished = done_bytes == total_bytes;
  const auto now = std::chrono::steady_clock::now();
  if (!finished && now - shown_at_ < (on_terminal_ ? 100ms : 3000ms)) return;
  shown_at_ = now;

  const int64_t percent = done_bytes >= total_bytes ? 100 : done_bytes * 100 / total_bytes;
  const std::string amount = format_text("{:3}% of {:>9}", percent, format_bytes(total_bytes));
  if (!on_terminal_) return print_note(format_text("{}: {}% of {}", label, percent, format_bytes(total_bytes)));

  // A line that wrapped could not be redrawn, so the label gives way on a narrow terminal.
  constexpr size_t bar_columns = 20;
  const std::string bar =
      format_text(" [{:{}}] {}", std::string(percent * bar_columns / 100, '#'), bar_columns, amount);
  const size_t label_columns = std::min<size_t>(std::max(terminal_columns(), bar.size() + 1) - bar.size() - 1, 44);
  print(format_text("\r{0:{1}.{1}}{2}{3}", printable(label), label_columns, bar, finished ? "\n" : ""));
  line_open_ = !finished;
}

}  // namespace tessera::cli
