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
};

// An amount to add to one logit.
struct LogitDelta {
  int32_t row = 0;  // of the logits
  int32_t token = 0;
  float amount = 0;
};

// In place of a number of top alternatives: no log-probabilities are wanted.
inline constexpr int32_t unscored = -1;

}  // namespace tessera
