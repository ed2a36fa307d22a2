// Reads lines in bounded memory, each as soon as it has arrived.
#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "cli/file.h"
#include "protocol/request.h"

namespace tessera::cli {

struct Line {
  std::string text;  // without a byte-order mark or line ending
  int64_t number = 0;
  bool too_long = false;  // the text is then empty
  bool ended = false;     // by a line feed, which the last line may lack
  int64_t start_byte = 0;

  bool is_blank() const { return !too_long && text.find_first_not_of(" \t\r") == std::string::npos; }
  // Throws an Error for a line that was too long.
  void check_length() const;
  protocol::Request request() const;
};

class LineReader {
 public:
  explicit LineReader(const File& file, size_t max_line_bytes = protocol::max_request_bytes);

  // Nothing at the end of the file, or once `stop` is requested.
  std::optional<Line> next(const std::stop_token& stop = {});
  std::optional<Line> next_nonblank(const std::stop_token& stop = {});

 private:
  bool refill(const std::stop_token& stop);
  // The buffered bytes up to and including the next line feed.
  std::string_view take_piece();

  const File& file_;
  size_t max_line_bytes_;
  std::vector<char> buffer_;
  std::string_view unread_;
  int64_t taken_bytes_ = 0;
  int64_t num_lines_ = 0;
  bool in_refused_line_ = false;
  bool at_end_ = false;
};

}  // namespace tessera::cli
