// Turns text into token ids and back, as a checkpoint's tokenizer.json describes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct TokenizerPipeline;

// Immutable: any number of threads may use one at once, and copies share their tables.
class Tokenizer {
 public:
  // Reads the folder's tokenizer.json, amended by the files beside it as transformers' AutoTokenizer amends it.
  static Tokenizer load(const std::filesystem::path& folder);
  // The contents of a tokenizer.json, taken as they are.
  static Tokenizer parse(std::string_view tokenizer_json);

  // `add_special_tokens` adds those that frame every text, such as BOS: a rendered chat prints its own and takes none.
  // Special tokens spelled out in the text are recognised either way. Text that is not UTF-8 is an Error.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // Always valid UTF-8. An id without a token adds nothing.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens = true) const;

  // The highest id + 1. A model may have more logits than this.
  int32_t num_ids() const;

  // Tokens as the vocabulary spells them: "<|im_end|>", "Ġthe".
  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;
  bool is_special(int32_t id) const;
  // What a token adds in the middle of a text, which may be part of a character. Empty for an id without a token.
  std::string bytes_of(int32_t id) const;

  // A text longer than N times this has more than N tokens, so it can be refused unread. Only text that the tokenizer
  // drops, such as spaces that an added token strips, is not counted.
  size_t max_token_bytes() const;

 private:
  friend class Detokenizer;

  explicit Tokenizer(std::shared_ptr<const TokenizerPipeline> pipeline);

  std::shared_ptr<const TokenizerPipeline> pipeline_;
};

}  // namespace tessera
