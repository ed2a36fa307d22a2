// A caller's timeout, as a condition variable can take it.
#pragma once

#include <algorithm>
#include <chrono>

namespace tessera {

// milliseconds::max() would overflow the clock's nanoseconds, and expire at once.
inline std::chrono::milliseconds within_clock(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(100));
}

}  // namespace tessera
