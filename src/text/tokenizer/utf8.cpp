// Well-formedness follows table 3-7 of the Unicode standard.
#include "text/tokenizer/utf8.h"

#include <utf8proc.h>

#include <array>

namespace tessera::utf8 {
namespace {

bool is_space(std::string_view bytes) {
  const auto character = static_cast<utf8proc_int32_t>(take(bytes));
  const utf8proc_category_t category = utf8proc_category(character);
  return (character >= '\t' && character <= '\r') || character == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

}  // namespace

Scan scan(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Scan::Kind::whole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Scan::Kind::invalid, 1};
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t length = std::countl_one(lead);
  for (size_t i = 1; i < length; ++i, lowest = 0x80, highest = 0xBF) {
    if (i == bytes.size()) return {Scan::Kind::unfinished, i};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < lowest || byte > highest) return {Scan::Kind::invalid, i};
  }
  return {Scan::Kind::whole, length};
}

void append(std::string& text, char32_t character) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

std::string_view without_leading_spaces(std::string_view text) {
  while (!text.empty() && is_space(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view without_trailing_spaces(std::string_view text) {
  while (!text.empty() && is_space(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

}  // namespace tessera::utf8
