// What is known of a generated token: its log-probability, and whether it ends its sequence.
#pragma once

#include <cstdint>

namespace tessera {

inline constexpr int32_t max_top_logprobs = 20;

struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;
};

// Kernels write it, and events carry it.
struct TokenScores {
  float logprob = 0;
  int32_t num_top = 0;
  ScoredToken top[max_top_logprobs];  // the first `num_top` count: likeliest first, ties to the lower id
};

enum class FinishReason : uint8_t {
  none,    // it goes on
  stop,    // it produced a stop token
  length,  // it reached its token limit or the end of the context
  cancelled,
  error,
};

// When a beam search ends, as transformers' `early_stopping` has it.
enum class EarlyStopping : uint8_t {
  heuristic,  // false: when no running beam is likely to beat the finished ones
  when_full,  // true: as soon as there are as many finished hypotheses as beams
  never,      // "never": only when no running beam can beat them
};

}  // namespace tessera
