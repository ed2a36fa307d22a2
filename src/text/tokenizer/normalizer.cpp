// Unicode normalization from utf8proc's parts: its own one-call form orders combining marks in quadratic time.
#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

using Characters = std::vector<utf8proc_int32_t>;

int combining_class(utf8proc_int32_t character) { return utf8proc_get_property(character)->combining_class; }

void decompose(std::string_view text, bool compatibility, Characters& out) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::array<utf8proc_int32_t, 18> parts{};  // Unicode promises that no character expands further
  while (!text.empty()) {
    const auto character = static_cast<utf8proc_int32_t>(utf8::take(text));
    const auto count = utf8proc_decompose_char(character, parts.data(), parts.size(), options, nullptr);
    out.insert(out.end(), parts.begin(), parts.begin() + count);
  }
}

void order_marks(Characters& characters) {
  const auto is_mark = [](utf8proc_int32_t character) { return combining_class(character) != 0; };
  for (auto end = characters.begin(); end != characters.end();) {
    const auto begin = std::find_if(end, characters.end(), is_mark);
    end = std::find_if_not(begin, characters.end(), is_mark);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
  }
}

void append_composed(Characters& characters, std::string& out) {
  // utf8proc 2.8 loses U+11A7 after a Hangul syllable. It combines with nothing, so a fresh start there is harmless.
  constexpr utf8proc_int32_t vowel_o_yae = 0x11A7;
  constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  for (auto begin = characters.begin(); begin != characters.end();) {
    const auto end = std::find(begin + 1, characters.end(), vowel_o_yae);
    const auto count = utf8proc_normalize_utf32(&*begin, end - begin, options);
    std::for_each_n(begin, count, [&](utf8proc_int32_t character) { utf8::append(out, character); });
    begin = end;
  }
}

}  // namespace

std::string normalize(const Normalizer& normalizer, std::string_view text) {
  std::string out(text);
  for (const NormalizerStep& step : normalizer) {
    if (!out.empty()) out = step.apply(out);
  }
  return out;
}

std::string to_unicode_form(std::string_view text, UnicodeForm form) {
  const auto is_ascii = [](char byte) { return (byte & 0x80) == 0; };
  std::string out;
  Characters characters;
  // ASCII is already in every form, and only its last character can combine with what follows.
  for (auto done = text.begin();;) {
    const auto first_other = std::find_if_not(done, text.end(), is_ascii);
    if (first_other == text.end()) return out.append(done, text.end());
    const auto begin = first_other == done ? done : first_other - 1;
    out.append(done, begin);
    done = std::find_if(first_other, text.end(), is_ascii);

    characters.clear();
    decompose({begin, done}, form.compatibility, characters);
    order_marks(characters);
    if (form.composed) {
      append_composed(characters, out);
    } else {
      for (const utf8proc_int32_t character : characters) utf8::append(out, character);
    }
  }
}

std::string to_lowercase(std::string_view text) {
  constexpr char32_t dotted_capital_i = 0x130;  // the one character whose lower case is two
  std::string out;
  while (!text.empty()) {
    const char32_t character = utf8::take(text);
    utf8::append(out, utf8proc_tolower(static_cast<utf8proc_int32_t>(character)));
    if (character == dotted_capital_i) utf8::append(out, 0x307);
  }
  return out;
}

}  // namespace tessera
