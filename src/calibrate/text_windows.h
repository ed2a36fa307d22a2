// Cuts a text file into the windows of tokens that calibration and perplexity run, each as a sequence of its own.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "text/tokenizer.h"

namespace tessera {

struct TextWindows {
  std::vector<std::vector<int32_t>> windows;  // in order, without overlap; only the last may be short
  int32_t num_opening = 0;                    // each begins with this many tokens that are not the text's, such as BOS
  int64_t num_bytes = 0;
};

// Every window has at least two tokens. Throws an Error if that leaves none.
TextWindows read_text_windows(const std::filesystem::path& file, const Tokenizer& tokenizer, int32_t context);

}  // namespace tessera
