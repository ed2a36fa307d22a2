// How a request wants its answer decoded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "tessera/tokens.h"

namespace tessera::protocol {

inline constexpr size_t max_stop_strings = 64;
inline constexpr size_t max_stop_string_bytes = 4096;
inline constexpr size_t max_stop_token_ids = 256;
inline constexpr size_t max_words = 1024;         // in a list of bad words or stop sequences
inline constexpr size_t max_word_length = 16384;  // of all of those together, in ids or bytes

using TokenLists = std::vector<std::vector<int32_t>>;

// What is left empty comes from the checkpoint's generation_config.json, then from OpenAI's defaults.
struct Options {
  std::optional<int32_t> max_tokens;
  std::optional<float> temperature;
  std::optional<int32_t> top_k;
  std::optional<float> top_p;
  std::optional<int64_t> seed;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::string cache_salt;
  int32_t n = 1;  // choices for each prompt
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::optional<int32_t> logprobs;         // if set, report each token's, and this many of the likeliest tokens
  std::optional<int32_t> prompt_logprobs;  // the same for the prompt
  bool echo = false;                       // the text and log-probabilities begin with the prompt's

  std::optional<float> min_p;
  std::optional<float> top_p_decay;
  std::optional<float> top_p_min;
  std::optional<int32_t> top_p_reset_id;
  std::optional<float> repetition_penalty;
  std::optional<int32_t> no_repeat_ngram_size;
  std::optional<int32_t> min_tokens;
  std::vector<float> embedding_bias;
  std::vector<std::string> bad_words;
  std::optional<TokenLists> bad_words_token_ids;
  TokenLists stop_token_sequences;

  std::optional<int32_t> beam_width;
  std::optional<float> length_penalty;
  std::optional<EarlyStopping> early_stopping;
  float beam_diversity = 0;

  std::vector<int32_t> draft_token_ids;
  std::vector<float> draft_logits;  // [draft_token_ids][ids of the model]
  std::optional<float> draft_acceptance_threshold;
};

// Reads one field of a request, and returns whether it is one of these. Fails if the value has the wrong type.
bool read_option(std::string_view name, const Json& value, Options& options);

// The count of `logprobs`, `top_logprobs` or `prompt_logprobs`.
int32_t num_alternatives_of(const Json& value, std::string_view name);

// Fails, naming the option, unless each is in its range and they agree.
void check_options(const Options& options);

}  // namespace tessera::protocol
