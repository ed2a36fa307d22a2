// Turns one token's spelling into the bytes that it stands for.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// A step sees one token and whether it opens the text, and nothing else: that is what lets text be streamed.
using DecoderStep = std::function<std::string(std::string_view token, bool at_start)>;

struct TokenDecoder {
  std::vector<DecoderStep> steps;
  bool replaces_each_byte = false;  // a broken character gives one U+FFFD for each byte, not one in all
};

// A token with a character outside the byte-level alphabet stays as it is.
std::string decode_byte_level(std::string_view token);

// "<0x0A>" is a line feed. Any other token stays as it is.
std::string decode_byte_fallback(std::string_view token);

}  // namespace tessera
