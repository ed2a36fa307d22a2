// The plain data that describes one step to a back end. The scheduler writes it, and kernels read it as it is.
#pragma once

#include <cstdint>

#include "ops/sample_row.h"

namespace tessera {

// Stands in a step's tokens for the token that an earlier step sampled for the slice's row, which the host may not
// have seen yet. Only a slice's first token can be pending.
inline constexpr int32_t pending_token = -1;

// What sampling reports for logits that hold a NaN or an infinity.
inline constexpr int32_t non_finite_token = -2;

inline constexpr int32_t no_adapter = -1;

// The consecutive tokens that one sequence computes in a step. Slices follow one another in the step's tokens with no
// gaps; padding slices have no tokens and come last.
struct Slice {
  int32_t row = 0;          // the sequence's device row
  int32_t first_token = 0;  // index into the step's tokens
  int32_t num_tokens = 0;
  int32_t position = 0;    // of its first token; `prepare` takes it from the row when that token is pending
  int32_t first_page = 0;  // where the step's pages list the sequence's, from position 0 on; see Batch::page_index
  int32_t adapter = no_adapter;
  int32_t prefix_keys =
      0;  // this many first keys are seen by every query, even one before them; the step holds all or none
  int32_t long_context = 0;  // 1 rotates with the long frequencies
};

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
  int32_t max_samples = 0;  // rows of logits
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
  int32_t* positions = nullptr;  // [num_tokens]; 0 for padding
  int32_t* slots = nullptr;      // [num_page_groups][num_tokens]: page * page_size + offset in the page; -1 for padding
  int32_t* sampled_from = nullptr;  // [num_samples]: index of the token whose logits it reads; 0 for padding

  RowState* rows = nullptr;

  int32_t num_page_groups = 1;
  int32_t* token_slices = nullptr;  // written by `prepare`. [num_tokens]: index of the token's slice; -1 for padding

  // Where `pages` holds a group's page number `page` of the sequence whose list begins at `first_page`.
  constexpr int32_t page_index(int32_t first_page, int32_t page, int32_t group) const {
    return first_page + page * num_page_groups + group;
  }
};

}  // namespace tessera
