// The four steps from which every pre-tokenizer is built.
#include "text/tokenizer/pre_tokenizer.h"

#include "text/tokenizer/byte_alphabet.h"

namespace tessera {
namespace {

// Whether a word ends between two neighbouring stretches, each of which is a delimiter or not.
bool cuts_between(SplitBehavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  switch (behavior) {
    case SplitBehavior::merged_with_previous:
      return left_is_delimiter || !right_is_delimiter;
    case SplitBehavior::merged_with_next:
      return !left_is_delimiter || right_is_delimiter;
    case SplitBehavior::contiguous:
      return left_is_delimiter != right_is_delimiter;
    default:
      return true;
  }
}

// `rewrite(word, opens_input, out)` appends what one word becomes.
template <class Rewrite>
Words rewrite_words(const Words& words, Rewrite rewrite) {
  Words out{.opens_input = words.opens_input};
  out.text.reserve(words.text.size());
  out.ends.reserve(words.size());
  for (size_t i = 0; i < words.size(); ++i) {
    rewrite(words[i], i == 0 && words.opens_input, out);
    out.end_word();
  }
  return out;
}

}  // namespace

PreTokenizerStep split_words(const Pattern& pattern, SplitBehavior behavior, bool invert) {
  return [=](const Words& words) {
    return rewrite_words(words, [&](std::string_view word, bool, Words& out) {
      size_t done = 0;
      bool after_delimiter = false;
      const auto add_stretch = [&](size_t end, bool is_match) {
        const bool is_delimiter = is_match != invert;
        if (cuts_between(behavior, after_delimiter, is_delimiter)) out.end_word();
        if (!is_delimiter || behavior != SplitBehavior::removed) {
          out.text += word.substr(done, end - done);
        } else if (out.text.empty() && end > done) {
          out.opens_input = false;
        }
        done = end;
        after_delimiter = is_delimiter;
      };
      pattern.for_each_match(word, [&](size_t begin, size_t end) {
        if (begin > done) add_stretch(begin, false);
        add_stretch(end, true);
      });
      if (done < word.size()) add_stretch(word.size(), false);
    });
  };
}

PreTokenizerStep prefix_words(const std::string& prefix, bool only_first) {
  return [=](const Words& words) {
    return rewrite_words(words, [&](std::string_view word, bool opens_input, Words& out) {
      if ((opens_input || !only_first) && !word.starts_with(prefix)) out.text += prefix;
      out.text += word;
    });
  };
}

PreTokenizerStep replace_spaces(const std::string& replacement) {
  return [=, space = Pattern::literal(" ")](const Words& words) {
    return rewrite_words(
        words, [&](std::string_view word, bool, Words& out) { out.text += space.replace(word, replacement); });
  };
}

Words spell_bytes(const Words& words) {
  return rewrite_words(words, [](std::string_view word, bool, Words& out) {
    for (const unsigned char byte : word) {
      const char32_t character = character_of_byte[byte];  // at most two bytes of UTF-8
      if (character >= 0x80) out.text += static_cast<char>(0xC0 | character >> 6);
      out.text += static_cast<char>(character >= 0x80 ? 0x80 | (character & 0x3F) : character);
    }
  });
}

}  // namespace tessera
