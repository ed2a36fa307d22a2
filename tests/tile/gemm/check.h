// Runs a Variant on seeded operands in poisoned memory, and holds every byte of D's buffer to float64.
#pragma once

#include <string>
#include <vector>

#include "variant.h"

namespace tessera::tile::test {

struct Size {
  int32_t m, n, k;
};

enum class Alignment {
  whole,   // addresses and strides are multiples of 16 bytes
  none,    // strides are odd, and addresses one element on
  packed,  // no padding
};

struct Case {
  std::vector<Size> sizes;  // of each product; all alike, unless grouped
  Alignment alignment = Alignment::whole;
  unsigned column_major = 0b0010;  // a bit each for A, B, C and D, where the layout leaves it open
  bool scaled = false;             // or alpha is 1, beta is 0 and C is NaN
  bool in_place = false;
  bool fractions = false;  // or whole numbers, whose results must be exact
  bool pointers = false;
  bool shares_b = false;
  GemmSplit split{};
};

// Returns what went wrong, or the GEMM's own error after "refused: ".
std::string check(const Variant& variant, const Case& c);

}  // namespace tessera::tile::test
