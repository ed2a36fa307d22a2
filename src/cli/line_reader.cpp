#include "cli/line_reader.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>

#include "base/files.h"
#include "base/format.h"

namespace tessera::cli {

void Line::check_length() const {
  if (too_long) fail("line {} is longer than the limit of {} MiB", number, protocol::max_request_bytes >> 20);
}

protocol::Request Line::request() const {
  check_length();
  return protocol::parse_request(text, format_text("line {}", number));
}

LineReader::LineReader(const File& file, size_t max_line_bytes)
    : file_(file), max_line_bytes_(max_line_bytes), buffer_(size_t{64} << 10) {}

bool LineReader::refill(const std::stop_token& stop) {
  constexpr int stop_check_ms = 100;
  while (unread_.empty() && !at_end_ && !stop.stop_requested()) {
    pollfd input{.fd = file_.descriptor(), .events = POLLIN};
    if (TEMP_FAILURE_RETRY(poll(&input, 1, stop_check_ms)) == 0) continue;
    unread_ = {buffer_.data(), file_.read(buffer_)};
    at_end_ = unread_.empty();
  }
  return !unread_.empty() && !stop.stop_requested();
}

std::string_view LineReader::take_piece() {
  const size_t feed = unread_.find('\n');
  const std::string_view piece = feed == std::string_view::npos ? unread_ : unread_.substr(0, feed + 1);
  unread_.remove_prefix(piece.size());
  taken_bytes_ += static_cast<int64_t>(piece.size());
  return piece;
}

std::optional<Line> LineReader::next(const std::stop_token& stop) {
  while (in_refused_line_ && refill(stop)) in_refused_line_ = !take_piece().ends_with('\n');

  Line line{.number = ++num_lines_, .start_byte = taken_bytes_};
  while (!line.ended && refill(stop)) {
    line.text += take_piece();
    line.ended = line.text.ends_with('\n');
    if (line.ended) line.text.pop_back();
    if (line.text.size() > max_line_bytes_) {
      // It is reported now, and its rest is skipped by the next call.
      in_refused_line_ = !line.ended;
      return Line{.number = line.number, .too_long = true, .ended = true, .start_byte = line.start_byte};
    }
  }
  if (stop.stop_requested() || taken_bytes_ == line.start_byte) return std::nullopt;

  // Joined files have a mark at the start of each.
  line.text.erase(0, line.text.size() - without_byte_order_mark(line.text).size());
  if (line.text.ends_with('\r')) line.text.pop_back();
  return line;
}

std::optional<Line> LineReader::next_nonblank(const std::stop_token& stop) {
  std::optional<Line> line = next(stop);
  while (line && line->is_blank()) line = next(stop);
  return line;
}

}  // namespace tessera::cli
