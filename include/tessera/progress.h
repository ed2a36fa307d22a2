// How downloading and loading tell a front end how far they are.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace tessera {

// Called often, on the calling thread, and last with done_bytes == total_bytes. `what` is a file's name, or "weights".
// May be empty. It may throw to abandon the work.
using Progress = std::function<void(std::string_view what, int64_t done_bytes, int64_t total_bytes)>;

}  // namespace tessera
