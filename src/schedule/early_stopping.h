// When a beam search ends, as transformers' `early_stopping` has it.
#pragma once

#include <cstdint>

namespace tessera {

enum class EarlyStopping : uint8_t {
  heuristic,  // false: when no running beam is likely to beat the finished ones
  when_full,  // true: as soon as there are as many finished hypotheses as beams
  never,      // "never": only when no running beam can beat them
};

}  // namespace tessera
