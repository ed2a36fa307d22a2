#include "base/files.h"

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "base/format.h"

namespace tessera {

std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  return text.starts_with(mark) ? text.substr(mark.size()) : text;
}

std::string read_text_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  if (std::filesystem::is_directory(path)) fail("{} is a folder, but a file is needed", path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return std::string(without_byte_order_mark(text.view()));
}

}  // namespace tessera
