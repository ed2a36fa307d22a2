#include "base/format.h"

#include <fmt/format.h>

namespace tessera {

std::string format_erased(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string printable(std::string_view text) {
  std::string result;
  for (const unsigned char c : text) {
    if (c == '\n') {
      result += "\\n";
    } else if (c < 0x20 || c == 0x7f) {
      result += format_text("\\x{:02x}", c);
    } else {
      result += static_cast<char>(c);
    }
  }
  return result;
}

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1000) return format_text("{} bytes", bytes);
  double amount = static_cast<double>(bytes) / 1000;
  for (const char* unit : {"kB", "MB", "GB"}) {
    if (amount < 999.95) return format_text("{:.1f} {}", amount, unit);
    amount /= 1000;
  }
  return format_text("{:.1f} TB", amount);
}

}  // namespace tessera
