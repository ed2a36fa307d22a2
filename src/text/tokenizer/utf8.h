// Reads and writes single UTF-8 characters.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

namespace tessera::utf8 {

inline constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

// The first character of bytes that may not be UTF-8.
struct Scan {
  enum class Kind { whole, unfinished, invalid } kind;
  size_t num_bytes;  // at least 1; when invalid, the bytes that one U+FFFD stands for
};
Scan scan(std::string_view bytes);

void append(std::string& text, char32_t character);

// Everything below takes valid UTF-8 that is not empty.

inline std::string_view first_character(std::string_view text) {
  return text.substr(0, std::max(1, std::countl_one(static_cast<unsigned char>(text[0]))));
}

inline std::string_view last_character(std::string_view text) {
  size_t begin = text.size() - 1;
  while ((text[begin] & 0xC0) == 0x80) --begin;
  return text.substr(begin);
}

// Removes the first character and returns it.
inline char32_t take(std::string_view& text) {
  const std::string_view bytes = first_character(text);
  text.remove_prefix(bytes.size());
  if (bytes.size() == 1) return bytes[0];
  char32_t character = bytes[0] & (0x7F >> bytes.size());
  for (const char byte : bytes.substr(1)) character = character << 6 | (byte & 0x3F);
  return character;
}

// These take any valid UTF-8. A space is a character with Unicode's White_Space property.
std::string_view without_leading_spaces(std::string_view text);
std::string_view without_trailing_spaces(std::string_view text);

}  // namespace tessera::utf8
