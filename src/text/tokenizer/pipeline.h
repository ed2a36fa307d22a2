// Everything that a tokenizer is made of.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace tessera {

// The special tokens that frame a text.
struct Frame {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

struct TokenizerPipeline {
  // Called once, with the other stages in place.
  // A token added twice keeps its id and takes the later settings, except that it stays special.
  void add_tokens(const std::vector<AddedToken>& tokens);

  // In the order in which text meets them.
  AddedTokenMatcher raw_tokens;
  Normalizer normalizer;
  AddedTokenMatcher normalized_tokens;
  std::vector<PreTokenizerStep> pre_tokenizer;
  Bpe model;
  Frame frame;
  TokenDecoder decoder;

  Vocabulary added_vocabulary;
  std::unordered_map<int32_t, AddedToken> added_tokens;  // by id, with `content` as matched and decoded
  size_t max_added_token_bytes = 0;
};

}  // namespace tessera
