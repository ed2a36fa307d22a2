// Byte-pair encoding: a word starts as characters, and neighbours merge in the order of the merge list.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/vocabulary.h"

namespace tessera {

struct BpeOptions {
  std::optional<std::string> unknown_token;  // without one, a character outside the vocabulary is dropped
  bool fuse_unknown = false;                 // one unknown token stands for a whole run
  bool byte_fallback = false;                // such a character becomes <0xNN> tokens instead
  bool ignore_merges = false;                // a word that is in the vocabulary is one token
};

struct MergeRule {
  std::string left;
  std::string right;
};

class Bpe {
 public:
  Bpe(Vocabulary vocabulary, std::span<const MergeRule> rules, const BpeOptions& options);

  // Appends the words' tokens. A word of n characters takes n log n time.
  void encode(const Words& words, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr int32_t none = -1;

  struct Merge {
    int32_t left = none;
    int32_t right = none;
    int32_t rank = none;
    int32_t merged = none;
  };
  struct Symbol;
  struct Scratch;

  // Where the pair is in merges_, or the empty slot where it would go.
  size_t slot_of(int32_t left, int32_t right) const;
  void split_into_symbols(std::string_view word, std::vector<Symbol>& symbols) const;
  bool may_join(const Symbol& left, const Symbol& right) const;
  void merge_symbols(Scratch& scratch) const;
  void merge_part(Scratch& scratch, int32_t begin, int32_t end) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  int32_t unknown_id_ = none;
  std::vector<Merge> merges_;           // open addressing: a power of two in size, at most half full
  std::bitset<256 * 256> joints_;       // the last byte of a merge's left token, with the first byte of its right one
  std::vector<int32_t> character_ids_;  // by code point, up to the highest that is a token
  std::array<int32_t, 256> byte_ids_{};
};

}  // namespace tessera
