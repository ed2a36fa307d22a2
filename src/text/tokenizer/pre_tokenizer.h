// Cuts normalized text into the words within which merges happen.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"

namespace tessera {

// Words laid end to end. None is empty.
struct Words {
  std::string text;
  std::vector<size_t> ends;
  bool opens_input = false;  // nothing, not even an added token, came before the first word

  size_t size() const { return ends.size(); }

  std::string_view operator[](size_t index) const {
    const size_t begin = index == 0 ? 0 : ends[index - 1];
    return std::string_view(text).substr(begin, ends[index] - begin);
  }

  // Makes a word of the text appended since the last one.
  void end_word() {
    if (text.size() > (ends.empty() ? 0 : ends.back())) ends.push_back(text.size());
  }
};

using PreTokenizerStep = std::function<Words(const Words&)>;

// What becomes of the delimiters that a pattern matches.
enum class SplitBehavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

// With `invert`, the delimiters are the text between matches.
PreTokenizerStep split_words(const Pattern& pattern, SplitBehavior behavior, bool invert = false);

// Puts `prefix` before each word that lacks it, or only before the word that opens the input.
PreTokenizerStep prefix_words(const std::string& prefix, bool only_first);

PreTokenizerStep replace_spaces(const std::string& replacement);

// Spells every byte with its character of the byte-level alphabet.
Words spell_bytes(const Words& words);

}  // namespace tessera
