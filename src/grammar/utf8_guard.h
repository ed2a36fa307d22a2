// Keeps a reply valid UTF-8. xgrammar's negated character classes let through overlong forms and surrogates.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace tessera::grammar {

class Utf8Guard {
 public:
  // What the bytes so far ask of the next. After four of the leading bytes, fewer values than usual may follow.
  enum State : uint8_t { whole, one_more, two_more, three_more, after_e0, after_ed, after_f0, after_f4, broken };

  // By id; empty for a token that is not text.
  explicit Utf8Guard(const std::vector<std::string>& token_bytes) : next_(token_bytes.size()) {
    for (int state = whole; state < broken; ++state) {
      masks_[state].resize((token_bytes.size() + 31) / 32);
      for (size_t id = 0; id < token_bytes.size(); ++id) {
        auto next = static_cast<State>(state);
        for (const char byte : token_bytes[id]) next = after_byte(next, byte);
        next_[id][state] = next;
        if (next != broken) masks_[state][id / 32] |= 1U << id % 32;
      }
    }
  }

  State after(State state, size_t id) const { return id < next_.size() ? next_[id][state] : broken; }

  // A bit for each token that does not break the text.
  std::span<const uint32_t> mask(State state) const { return masks_[state]; }

 private:
  static State after_byte(State state, unsigned char byte) {
    if (state == whole) {
      if (byte < 0x80) return whole;
      if (byte < 0xC2 || byte > 0xF4) return broken;
      if (byte < 0xE0) return one_more;
      if (byte < 0xF0) return byte == 0xE0 ? after_e0 : byte == 0xED ? after_ed : two_more;
      return byte == 0xF0 ? after_f0 : byte == 0xF4 ? after_f4 : three_more;
    }
    const int min = state == after_e0 ? 0xA0 : state == after_f0 ? 0x90 : 0x80;
    const int max = state == after_ed ? 0x9F : state == after_f4 ? 0x8F : 0xBF;
    if (state == broken || byte < min || byte > max) return broken;
    if (state == one_more) return whole;
    return state == three_more || state == after_f0 || state == after_f4 ? two_more : one_more;
  }

  std::vector<std::array<State, broken>> next_;
  std::array<std::vector<uint32_t>, broken> masks_;
};

}  // namespace tessera::grammar
