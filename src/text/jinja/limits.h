// The limits that make a runaway template an Error instead of a hang or a crash.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/format.h"

namespace tessera::jinja {

inline constexpr size_t max_source_bytes = size_t{1} << 20;
inline constexpr size_t max_text_bytes = size_t{64} << 20;  // of the output, and of any one string
inline constexpr int64_t max_steps = 50'000'000;
inline constexpr int max_nesting = 256;     // of the source, and of any one value
inline constexpr int max_recursion = 2000;  // statements and expressions being evaluated at once
inline constexpr int max_range_items = 100'000;

// The work left to one rendering. Whatever allocates or scans pays by the byte, so it bounds memory as well as time.
class Budget {
 public:
  void spend_steps(size_t num_steps) {
    num_steps_left_ -= static_cast<int64_t>(num_steps);
    if (num_steps_left_ < 0) fail("rendering takes more than {} steps", max_steps);
  }

  void spend_bytes(size_t num_bytes) { spend_steps(1 + num_bytes / 16); }

 private:
  int64_t num_steps_left_ = max_steps;
};

inline void check_text_size(size_t num_bytes) {
  if (num_bytes > max_text_bytes) fail("a text grows longer than {} MiB", max_text_bytes >> 20);
}

// Builds a string within the limits.
class Writer {
 public:
  explicit Writer(Budget& budget) : budget_(budget) {}

  Writer& operator<<(std::string_view piece) {
    check_text_size(text_.size() + piece.size());
    budget_.spend_bytes(piece.size());
    text_ += piece;
    return *this;
  }

  std::string take() { return std::move(text_); }

 private:
  Budget& budget_;
  std::string text_;
};

// Counts one level of recursion for as long as it lives.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) {
    if (depth_ == limit) fail("the template nests or recurses more than {} levels deep", limit);
    ++depth_;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace tessera::jinja
