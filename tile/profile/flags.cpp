#include "profile/flags.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdio>

#include "tessera/error.h"

namespace tessera::tile::profile {

Flags::Flags(const std::vector<std::string>& words, std::map<std::string, std::string> defaults, bool takes_operands)
    : values_(std::move(defaults)) {
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (takes_operands && !word.starts_with("--")) {
      operands_.push_back(word);
      continue;
    }
    const size_t equals = word.find('=');
    const auto flag = values_.find(word.substr(0, equals));
    if (flag == values_.end()) throw Error("this command does not take \"" + word + "\". See tile-profile --help.");
    if (equals == std::string::npos && i + 1 == words.size()) throw Error(word + " needs a value.");
    flag->second = equals == std::string::npos ? words[++i] : word.substr(equals + 1);
  }
}

int32_t Flags::number(const std::string& name, int32_t least) const { return parse_number(text(name), least, name); }

std::vector<std::string> Flags::list(const std::string& name) const { return split_at(lower_case(text(name)), ','); }

std::vector<int32_t> Flags::numbers(const std::string& name) const {
  constexpr size_t most = 10000;
  std::vector<int32_t> values;
  for (const std::string& item : list(name)) {
    const auto parts = split_at(item, ':');
    if (parts.size() != 3) {
      values.push_back(parse_number(item, 1, name));
      continue;
    }
    const bool multiplies = parts[2].starts_with('*');
    const int32_t first = parse_number(parts[0], 1, name),
                  last = parse_number(parts[1], first, name + ", as a range's end,");
    const int32_t step = parse_number(parts[2].substr(multiplies), 1 + multiplies, name + ", as a range's step,");
    for (int64_t value = first; value <= last; value = multiplies ? value * step : value + step) {
      if (values.size() >= most) throw Error(name + " has over 10,000 values. Take longer steps.");
      values.push_back(static_cast<int32_t>(value));
    }
  }
  return values;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::vector<std::string> split_at(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

int32_t parse_number(const std::string& text, int32_t least, const std::string& where) {
  int32_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least) {
    throw Error(where + " needs a whole number from " + std::to_string(least) + " to 2147483647, not \"" + text +
                "\".");
  }
  return value;
}

void print_line(const std::string& line) {
  if (std::puts(line.c_str()) < 0 || std::fflush(stdout) != 0)
    throw Error("the output cannot be written. Is the disk full?");
}

}  // namespace tessera::tile::profile
