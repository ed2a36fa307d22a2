// The characters with which a byte-level vocabulary spells bytes.
#pragma once

#include <array>
#include <cstdint>

namespace tessera {

// A printable Latin-1 byte is its own character. The other 68 take U+0100 and up, in order.
inline constexpr std::array<char32_t, 256> character_of_byte = [] {
  std::array<char32_t, 256> characters{};
  char32_t next_spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = printable ? byte : next_spare++;
  }
  return characters;
}();

// -1 for a character that spells no byte.
inline constexpr std::array<int16_t, 0x100 + 68> byte_of_character = [] {
  std::array<int16_t, 0x100 + 68> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[character_of_byte[byte]] = byte;
  return bytes;
}();

}  // namespace tessera
