// A tokenizer.json whose ids can be read off a text, shaped like Llama 2's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.h"

namespace tessera::protocol {

inline constexpr int32_t space_hi_id = 256;  // " Hi", which only decoding uses
inline constexpr int32_t bos_id = 257;
inline constexpr int32_t tool_calls_id = 258;  // "[TOOL_CALLS]"

// Ids 0 to 255 are the bytes. <s> opens a text, and decoding drops a text's first space.
inline std::string byte_tokenizer_json() {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += format_text(R"("<0x{0:02X}>": {0}, )", byte);
  return R"({
    "added_tokens": [{"id": 257, "content": "<s>", "special": true},
                     {"id": 258, "content": "[TOOL_CALLS]", "special": true}],
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [257]}},
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)" +
         bytes + R"("▁Hi": 256}}})";
}

inline std::vector<int32_t> byte_ids(std::string_view text) {
  std::vector<int32_t> ids;
  for (const char byte : text) ids.push_back(static_cast<unsigned char>(byte));
  return ids;
}

}  // namespace tessera::protocol
