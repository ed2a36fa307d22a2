// Rows of logits for the tests of sampling, editing and scoring.
#pragma once

#include <algorithm>

#include "ops/harness.h"

namespace tessera::conformance {

// In probability: the room for fp32 exponentials and sums.
inline constexpr double tolerance = 2e-5;

using Logits = std::vector<float>;

// Bell-shaped, so that a few tokens hold much of the probability and the tail is long.
inline Logits bell_logits(int vocabulary, float mean) {
  Random random(vocabulary);
  Logits logits(vocabulary, mean);
  for (float& logit : logits) {
    for (int i = 0; i < 4; ++i) logit += random.value(1.5f, DType::fp32);
  }
  return logits;
}

inline HostMatrix stacked(const std::vector<Logits>& rows) {
  HostMatrix matrix{static_cast<int>(rows.size()), static_cast<int>(rows[0].size())};
  for (int i = 0; i < matrix.num_rows; ++i) std::ranges::copy(rows[i], matrix[i]);
  return matrix;
}

}  // namespace tessera::conformance
