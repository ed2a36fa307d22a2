// JSON parsing within limits. Only sources that look inside a value include <nlohmann/json.hpp>, which is slow to
// compile.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace tessera {

// Keeps key order, which templates and responses need, at a cost quadratic in an object's keys.
using Json = nlohmann::ordered_json;
// For objects with very many keys: vocabularies and tensor tables.
using SortedJson = nlohmann::json;

inline constexpr int max_json_depth = 128;
inline constexpr int max_json_keys = 4096;  // in one object of a Json

// `source` names the text in errors: "config.json", "line 7".
Json parse_json(std::string_view text, std::string_view source);
SortedJson parse_sorted_json(std::string_view text, std::string_view source);

// The file must hold an object.
Json read_json_file(const std::filesystem::path& path);

}  // namespace tessera
