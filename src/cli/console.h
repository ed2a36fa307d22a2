// Everything that goes to standard error: notes, errors and progress.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

namespace tessera::cli {

// Each prints exactly one line. Control characters are spelled out, since messages quote what users and files say.
void print_note(std::string_view text);
void print_error(std::string_view message);

// For a message that another sentence is to follow.
std::string_view without_full_stop(std::string_view message);

// A bar on a terminal; anywhere else, a plain line every few seconds and one at the end.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(std::string_view label, int64_t done_bytes, int64_t total_bytes);

 private:
  bool on_terminal_;
  bool line_open_ = false;
  std::chrono::steady_clock::time_point shown_at_;
};

}  // namespace tessera::cli
