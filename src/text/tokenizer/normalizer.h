// The rewrites that text goes through before it is split into words.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct NormalizerStep {
  std::function<std::string(std::string_view)> apply;  // never given empty text
  size_t max_shrink = 1;                               // the most bytes of input for each byte of output
};

using Normalizer = std::vector<NormalizerStep>;

std::string normalize(const Normalizer& normalizer, std::string_view text);

struct UnicodeForm {
  bool composed = false;       // NFC and NFKC
  bool compatibility = false;  // NFKC and NFKD
};

std::string to_unicode_form(std::string_view text, UnicodeForm form);
std::string to_lowercase(std::string_view text);

}  // namespace tessera
