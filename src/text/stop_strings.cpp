// One Knuth-Morris-Pratt automaton for each stop.
#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace tessera {
namespace {

// How much of `stop` is matched after `byte`, when `num_matched` bytes were before it.
size_t advance(std::string_view stop, const std::vector<uint32_t>& borders, size_t num_matched, char byte) {
  while (num_matched > 0 && stop[num_matched] != byte) num_matched = borders[num_matched - 1];
  return stop[num_matched] == byte ? num_matched + 1 : 0;
}

}  // namespace

StopStrings::StopStrings(const std::vector<std::string>& stops) {
  for (const std::string& text : stops) {
    if (text.empty()) fail("a stop string is empty, and would end every answer at once. Remove it.");
    std::vector<uint32_t> borders(text.size());
    for (size_t i = 1; i < text.size(); ++i) borders[i] = advance(text, borders, borders[i - 1], text[i]);
    stops_.push_back({.text = text, .borders = std::move(borders)});
  }
}

std::string StopStrings::push(std::string_view chunk) {
  if (stopped_ || chunk.empty()) return {};
  size_t num_unsafe = 0;
  for (const char byte : chunk) {
    held_ += byte;
    num_unsafe = 0;
    size_t num_completed = 0;
    for (Stop& stop : stops_) {
      stop.num_matched = advance(stop.text, stop.borders, stop.num_matched, byte);
      num_unsafe = std::max(num_unsafe, stop.num_matched);
      if (stop.num_matched == stop.text.size()) num_completed = std::max(num_completed, stop.num_matched);
    }
    if (num_completed > 0) {
      stopped_ = true;
      held_.resize(held_.size() - num_completed);
      return finish();
    }
  }
  std::string safe = held_.substr(num_sent_, held_.size() - num_unsafe - num_sent_);
  num_sent_ += safe.size();
  // Erasing moves the held suffix, so it waits until as many bytes have gone out.
  if (num_sent_ >= num_unsafe) held_.erase(0, std::exchange(num_sent_, 0));
  return safe;
}

std::string StopStrings::finish() {
  for (Stop& stop : stops_) stop.num_matched = 0;
  return std::exchange(held_, {}).substr(std::exchange(num_sent_, 0));
}

}  // namespace tessera
