#include "base/json.h"

#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/format.h"

namespace tessera {
namespace {

// One pass over the brackets and colons outside strings. nlohmann's own callback parser is quadratic in the
// objects of an array, so it cannot do this.
void check_limits(std::string_view text, std::string_view source, int max_keys) {
  std::array<int, max_json_depth + 1> num_keys{};
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '{' || c == '[') {
      if (++depth > max_json_depth) fail("{} is nested more than {} levels deep", source, max_json_depth);
      num_keys[depth] = 0;
    } else if ((c == '}' || c == ']') && depth > 0) {
      --depth;
    } else if (c == ':' && num_keys[depth]++ == max_keys) {
      fail("{} has an object with more than {} keys", source, max_keys);
    }
  }
}

template <class Value>
Value parse(std::string_view text, std::string_view source, int max_keys) {
  check_limits(text, source, max_keys);
  try {
    return Value::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // The library's message opens with its error number, and may quote input of any length and encoding.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    fail("{} is not valid JSON: {}", source, reason.substr(0, reason.find("; last read")).substr(0, 200));
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) { return parse<Json>(text, source, max_json_keys); }

SortedJson parse_sorted_json(std::string_view text, std::string_view source) {
  return parse<SortedJson>(text, source, std::numeric_limits<int>::max() - 1);
}

Json read_json_file(const std::filesystem::path& path) {
  Json value = parse_json(read_text_file(path), path.string());
  if (!value.is_object()) fail("{} must hold a JSON object, but holds {}", path.string(), value.type_name());
  return value;
}

}  // namespace tessera
