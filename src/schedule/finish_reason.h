// Why a sequence ended.
#pragma once

#include <cstdint>

namespace tessera {

enum class FinishReason : uint8_t {
  none,    // it goes on
  stop,    // it produced a stop token
  length,  // it reached its token limit or the end of the context
  cancelled,
  error,
};

}  // namespace tessera
