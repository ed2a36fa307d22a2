// Finds the first stop string in streamed text, in time linear in the text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// The text ends before the stop that is completed first (the longest, if several end together), however it is chunked.
class StopStrings {
 public:
  // Stops are valid UTF-8. An empty one is an Error.
  explicit StopStrings(const std::vector<std::string>& stops = {});

  // The text that is now safe to send: all but a stop, what follows one, and a suffix that could begin one. It is valid
  // UTF-8 if the chunks are.
  std::string push(std::string_view chunk);

  // Releases the suffix held back, when the text ends for another reason. Empty once stopped.
  std::string finish();

  bool stopped() const { return stopped_; }

 private:
  struct Stop {
    std::string text;
    std::vector<uint32_t> borders;  // [i]: the longest proper prefix of text[0..i] that is also its suffix
    size_t num_matched = 0;
  };

  std::vector<Stop> stops_;
  std::string held_;
  size_t num_sent_ = 0;  // bytes at the front of held_ that are out already
  bool stopped_ = false;
};

}  // namespace tessera
