// The spellings of numbers within bounds, and of strings in a format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/language.h"

namespace tessera::grammar {

inline constexpr int64_t max_multiple = 1000;

// On which sides of `value` a number may be.
struct Bound {
  long double value;  // holds any double and any 64-bit integer
  bool below = false;
  bool equal = false;
  bool above = false;

  bool allows(long double number) const { return number < value ? below : number > value ? above : equal; }
  Bound opposite() const { return {value, !below, !equal, !above}; }
};

struct Numbers {
  bool integers = true;
  bool fractions = true;
  int64_t multiple = 1;  // of the integers
  std::vector<Bound> bounds;
};

Language spellings(const Numbers& numbers, Budget& budget);

// Matches the usual strings of a format, and none outside it. Empty for a format that JSON Schema does not define.
std::string format_pattern(std::string_view format);

}  // namespace tessera::grammar
