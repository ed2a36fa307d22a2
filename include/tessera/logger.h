// Where the library's messages go.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace tessera {

enum class LogLevel : uint8_t { debug, info, warning, error, off };

std::string_view name_of(LogLevel level);

struct Logger {
  LogLevel level = LogLevel::warning;  // messages below it are dropped
  // Called on any thread, maybe on several at once. Without one, each message is one line of standard error, with its
  // control characters spelled out.
  std::function<void(LogLevel, std::string_view)> write;

  // An exception from `write` loses the message and nothing else.
  void log(LogLevel severity, std::string_view message) const noexcept;
};

}  // namespace tessera
