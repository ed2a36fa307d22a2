// A tokenizer small enough to reason about, shaped like Llama 2's.
#pragma once

#include <string>

#include "base/format.h"
#include "text/tokenizer.h"

namespace tessera {

// Ids 0 to 255 are the bytes. The only word is "▁Hi", and <s> opens a text.
inline Tokenizer tiny_byte_fallback() {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += format_text(R"("<0x{0:02X}>": {0}, )", byte);
  return Tokenizer::parse(R"({
    "added_tokens": [{"id": 261, "content": "<s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [261]}},
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": ["H i", "▁ Hi"], "vocab": {)" +
                          bytes + R"("▁": 256, "H": 257, "i": 258, "Hi": 259, "▁Hi": 260}}})");
}

}  // namespace tessera
