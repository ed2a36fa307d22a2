#include "calibrate/text_windows.h"

#include <algorithm>

#include "base/files.h"
#include "base/format.h"

namespace tessera {

TextWindows read_text_windows(const std::filesystem::path& file, const Tokenizer& tokenizer, int32_t context) {
  const std::vector<int32_t> opening = tokenizer.encode("", /*add_special_tokens=*/true);
  if (const int64_t least = std::max<int64_t>(std::ssize(opening) + 1, 2); context < least) {
    fail("--context is {}, but must be at least {}.", context, least);
  }
  std::string text = read_text_file(file);
  size_t length = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[length++] = text[i];
  }
  text.resize(length);

  std::vector<int32_t> tokens;
  try {
    tokens = tokenizer.encode(text, /*add_special_tokens=*/false);
  } catch (const Error& error) {
    fail("{} cannot be read as text: {}", file.string(), error.what());
  }

  TextWindows result{.num_opening = static_cast<int32_t>(opening.size()), .num_bytes = std::ssize(text)};
  for (auto first = tokens.begin(); first != tokens.end();) {
    const auto last = first + std::min<int64_t>(context - result.num_opening, tokens.end() - first);
    std::vector<int32_t> window = opening;
    window.insert(window.end(), first, last);
    if (window.size() > 1) result.windows.push_back(std::move(window));
    first = last;
  }
  if (result.windows.empty()) fail("{} has too little text to predict a token from. Give a longer one.", file.string());
  return result;
}

}  // namespace tessera
