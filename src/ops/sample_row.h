// What the host tells a back end about each row of logits.
#pragma once

#include <cstdint>

namespace tessera {

// How to choose the token that follows a slice. Sample i reads logit row i.
struct SampleRow {
  int32_t slice = -1;     // -1 pads
  float temperature = 0;  // 0 is greedy, with ties going to the lower id
  int32_t top_k = 0;      // 0 is off
  float top_p = 1;
  uint64_t seed = 0;
  uint32_t choice = 0;
  // The row holds the logits of the token that lies this many before the slice's last. Only a sample with 0 updates the
  // slice's RowState.
  int32_t back = 0;
  float min_p = 0;
  // To judge a draft by its guesser's logits: the draft, and their row in Sample::draft_logits. -1 draws as usual.
  int32_t draft = -1;
  int32_t draft_row = 0;
  float draft_threshold = -1;  // at most 1; if negative, a random number takes its place
};

// What is done to one row of logits, in the order of the fields. Its lists follow one another in a step's words.
struct RowEdit {
  int32_t row = 0;
  int32_t first_word = 0;
  int32_t log_softmax = 0;  // 1 first turns the row into log-probabilities
  int32_t num_biases = 0;   // pairs of an id and the bits of a float to add; no id comes twice
  int32_t num_repeats = 0;  // distinct ids, whose x becomes x < 0 ? x * penalty : x / penalty
  float repetition_penalty = 1;
  int32_t num_penalties = 0;   // pairs, as the biases are
  int32_t num_bans = 0;        // ids
  int32_t num_mask_words = 0;  // 0, or a bit for each id (id % 32 of word id / 32): a clear one bans it
  float top_p = -1;            // unless negative, it replaces that of the row's sample

  constexpr int32_t num_words() const {
    return 2 * num_biases + num_repeats + 2 * num_penalties + num_bans + num_mask_words;
  }
};

// A token that may continue a beam.
struct Candidate {
  int32_t token = 0;
  float score = 0;    // its edited logit
  float logprob = 0;  // of the raw logits; only `score` operations write it
};

inline constexpr int32_t max_row_candidates = 256;

// In place of a number of top alternatives: no log-probabilities are wanted.
inline constexpr int32_t unscored = -1;

}  // namespace tessera
