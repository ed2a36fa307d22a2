// The log-probability of a token, and of the likeliest ones in its place. Kernels write it, and events carry it.
#pragma once

#include <cstdint>

namespace tessera {

inline constexpr int32_t max_top_logprobs = 20;

struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;
};

struct TokenScores {
  float logprob = 0;
  int32_t num_top = 0;
  ScoredToken top[max_top_logprobs];  // the first `num_top` count: likeliest first, ties to the lower id
};

}  // namespace tessera
