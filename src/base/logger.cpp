// The default log is standard error.
#include "tessera/logger.h"

#include <array>
#include <cstdio>

#include "base/format.h"

namespace tessera {

std::string_view name_of(LogLevel level) {
  constexpr std::array names{"debug", "info", "warning", "error", "off"};
  return names.at(static_cast<size_t>(level));
}

void Logger::log(LogLevel severity, std::string_view message) const noexcept {
  if (severity < level || severity == LogLevel::off) return;
  try {
    if (write) return write(severity, message);
    const std::string label = severity == LogLevel::info ? "" : format_text("{}: ", name_of(severity));
    std::fputs((label + printable(message) + '\n').c_str(), stderr);
  } catch (...) {  // NOLINT(bugprone-empty-catch): a broken log must not fail the work that it reports on
  }
}

}  // namespace tessera
