// Reads the text files that people write and publish.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tessera {

std::string_view without_byte_order_mark(std::string_view text);

// The whole file, less a UTF-8 byte-order mark.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace tessera
