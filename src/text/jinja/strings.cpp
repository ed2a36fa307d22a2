// Python's string primitives, on utf8proc's tables.
#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "base/format.h"

namespace tessera::jinja {
namespace {

bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

bool is_cased(char32_t code_point) {
  const auto category = utf8proc_category(code_point);
  return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL || category == UTF8PROC_CATEGORY_LT ||
         utf8proc_toupper(code_point) != utf8proc_tolower(code_point);
}

bool is_case_ignorable(char32_t code_point) {
  const auto category = utf8proc_category(code_point);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_LM || category == UTF8PROC_CATEGORY_SK ||
         std::u32string_view(U"'.:·‘’").find(code_point) != std::u32string_view::npos;
}

// Whether a capital sigma between these two texts ends a word.
bool ends_word(std::string_view before, std::string_view after) {
  while (!before.empty() && is_case_ignorable(first_code_point(last_character(before)))) {
    before.remove_suffix(last_character(before).size());
  }
  if (before.empty() || !is_cased(first_code_point(last_character(before)))) return false;
  while (!after.empty() && is_case_ignorable(first_code_point(after))) utf8::take(after);
  return after.empty() || !is_cased(first_code_point(after));
}

// utf8proc maps one character to one. Those that become several, as ß becomes SS, are those that also fold to several.
std::string raise_case(char32_t code_point, bool title) {
  std::array<utf8proc_int32_t, 4> folded{};
  auto count = utf8proc_decompose_char(code_point, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  const utf8proc_int32_t single = title ? utf8proc_totitle(code_point) : utf8proc_toupper(code_point);
  if (count == 1 || utf8proc_category(code_point) == UTF8PROC_CATEGORY_LU ||
      (title && utf8proc_category(single) == UTF8PROC_CATEGORY_LT)) {
    return encode_code_point(single);
  }
  if (title && folded[count - 1] == U'ι') folded[count - 1] = U'\u0345';  // an iota subscript stays one
  std::string raised;
  bool raising = true;
  for (const utf8proc_int32_t part : std::span(folded.data(), count)) {
    raised += encode_code_point(raising ? utf8proc_toupper(part) : part);
    if (title && is_cased(part)) raising = false;
  }
  return raised;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    utf8proc_int32_t code_point = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code_point);
    if (size < 0) return false;
    text.remove_prefix(size);
  }
  return true;
}

std::string encode_code_point(char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data())};
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), continues_character);
}

size_t offset_of_character(std::string_view text, size_t index) {
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (!continues_character(text[offset]) && index-- == 0) return offset;
  }
  return text.size();
}

bool is_space(char32_t code_point) {
  if (code_point < 0x80) return (code_point >= '\t' && code_point <= '\r') || (code_point >= 0x1c && code_point <= ' ');
  const auto category = utf8proc_category(code_point);
  return code_point == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_printable(char32_t code_point) {
  // The separators and the control, format and private characters are the last categories; unassigned is the first.
  const auto category = utf8proc_category(code_point);
  return code_point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string escape_code_point(char32_t code_point) {
  const uint32_t number = code_point;
  if (number < 0x100) return format_text("\\x{:02x}", number);
  return number < 0x10000 ? format_text("\\u{:04x}", number) : format_text("\\U{:08x}", number);
}

size_t find_text(std::string_view text, std::string_view needle, size_t from) {
  if (needle.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> characters) {
  std::u32string unwanted;
  for (std::string_view rest = characters.value_or(""); !rest.empty();) unwanted += utf8::take(rest);
  std::sort(unwanted.begin(), unwanted.end());
  const auto is_unwanted = [&](std::string_view rest) {
    const char32_t code_point = first_code_point(rest);
    return characters ? std::binary_search(unwanted.begin(), unwanted.end(), code_point) : is_space(code_point);
  };
  while (side != Side::right && !text.empty() && is_unwanted(text)) utf8::take(text);
  while (side != Side::left && !text.empty() && is_unwanted(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text;
}

std::string_view take_line(std::string_view& text, bool keep_ending) {
  constexpr std::u32string_view endings = U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029";
  const std::string_view whole = text;
  while (!text.empty()) {
    const size_t line_size = whole.size() - text.size();
    const char32_t code_point = utf8::take(text);
    if (endings.find(code_point) == std::u32string_view::npos) continue;
    if (code_point == '\r' && text.starts_with('\n')) text.remove_prefix(1);
    return whole.substr(0, keep_ending ? whole.size() - text.size() : line_size);
  }
  return whole;
}

std::string change_case(std::string_view text, Case to) {
  std::string changed;
  bool after_cased = false;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view before = text.substr(0, text.size() - rest.size());
    const char32_t code_point = utf8::take(rest);
    if (to == Case::upper || (to == Case::capitalized && before.empty()) || (to == Case::title && !after_cased)) {
      changed += raise_case(code_point, to != Case::upper);
    } else if (code_point == U'İ') {
      changed += "i\u0307";
    } else if (code_point == U'Σ' && ends_word(before, rest)) {
      changed += "ς";
    } else {
      changed += encode_code_point(utf8proc_tolower(code_point));
    }
    after_cased = is_cased(code_point);
  }
  return changed;
}

}  // namespace tessera::jinja
