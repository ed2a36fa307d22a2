// The two ways in which vocabularies spell raw bytes.
#include "text/tokenizer/decoder.h"

#include <charconv>

#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/utf8.h"

namespace tessera {

std::string decode_byte_level(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const char32_t character = utf8::take(rest);
    if (character >= byte_of_character.size() || byte_of_character[character] < 0) return std::string(token);
    bytes += static_cast<char>(byte_of_character[character]);
  }
  return bytes;
}

std::string decode_byte_fallback(std::string_view token) {
  unsigned char byte = 0;
  const bool is_byte = token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
                       std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5];
  return is_byte ? std::string(1, static_cast<char>(byte)) : std::string(token);
}

}  // namespace tessera
