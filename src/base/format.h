// Formatted messages and errors. fmt does not compile under nvcc, so CUDA sources use base/error.h alone.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace tessera {

// Out of line, so that fmt's machinery is compiled once.
std::string format_erased(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string format_text(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return format_erased(pattern, fmt::make_format_args(arguments...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Error(format_erased(pattern, fmt::make_format_args(arguments...)));
}

// One line, with control characters spelled out: messages quote what users and files say.
std::string printable(std::string_view text);

// Decimal units: "512 bytes", "4.9 GB".
std::string format_bytes(uint64_t bytes);

}  // namespace tessera
