// The plain data that describes one step to a back end. The scheduler writes it, and kernels read it as it is.
#pragma once

#include <cstdint>

namespace tessera {

// Stands in a step's tokens for the token that an earlier step sampled for the slice's row, which the host may not
// have seen yet. Only a slice's first token can be pending.
inline constexpr int32_t pending_token = -1;

// What sampling reports for logits that hold a NaN or an infinity.
inline constexpr int32_t non_finite_token = -2;

// The consecutive tokens that one sequence computes in a step. Slices follow one another in the step's tokens with no
// gaps; padding slices are all zeros and come last.
struct Slice {
  int32_t row = 0;          // the sequence's device row
  int32_t first_token = 0;  // index into the step's tokens
  int32_t num_tokens = 0;
  int32_t position = 0;    // of its first token; `prepare` takes it from the row when that token is pending
  int32_t first_page = 0;  // index into the step's pages, which list the sequence's pages from position 0 on
};

// How to choose the token that follows a slice. Sample i reads logit row i.
struct SampleRow {
  int32_t slice = -1;     // -1 pads
  float temperature = 0;  // 0 is greedy, with ties going to the lower id
  int32_t top_k = 0;      // 0 is off
  float top_p = 1;
  uint64_t seed = 0;
  uint32_t choice = 0;
};

// An amount to add to one logit.
struct LogitDelta {
  int32_t row = 0;  // of the logits
  int32_t token = 0;
  float amount = 0;
};

// In place of a number of top alternatives: no log-probabilities are wanted.
inline constexpr int32_t unscored = -1;

// What the device remembers of a sequence from step to step.
struct RowState {
  int32_t token = 0;     // sampled last
  int32_t position = 0;  // of that token
};

// The largest step that will ever run.
struct StepLimits {
  int32_t max_tokens = 0;
  int32_t max_slices = 0;
  int32_t max_context = 0;
};

// One step in device memory. The counts include padding; they and the pointers are all that a launch depends on, so a
// captured step can be replayed with other contents.
struct Batch {
  int32_t num_tokens = 0;
  int32_t num_slices = 0;
  int32_t num_samples = 0;
  int32_t page_size = 0;       // in tokens
  bool single_tokens = false;  // promises that no slice has more than one token

  // Uploaded by the host.
  Slice* slices = nullptr;             // [num_slices]
  const SampleRow* samples = nullptr;  // [num_samples]
  int32_t* tokens = nullptr;           // [num_tokens]; `prepare` fills in pending ones and sets padding to 0
  const int32_t* pages = nullptr;

  // Written by `prepare`.
  int32_t* positions = nullptr;     // [num_tokens]; 0 for padding
  int32_t* slots = nullptr;         // [num_tokens]: page * page_size + offset in the page; -1 for padding
  int32_t* sampled_from = nullptr;  // [num_samples]: index of the slice's last token; 0 for padding

  RowState* rows = nullptr;
};

}  // namespace tessera
