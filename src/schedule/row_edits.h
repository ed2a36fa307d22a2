// What is done to a step's logits before it samples.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/sample_row.h"

namespace tessera {

// A row is an index into the plan's samples.
struct RowEdits {
  std::vector<RowEdit> rows;
  std::vector<int32_t> words;  // the rows' lists, in the rows' order

  void clear() {
    rows.clear();
    words.clear();
  }
};

// No list of a row has more entries than there are ids.
constexpr int64_t max_edit_words(int32_t vocab_size) { return int64_t{6} * vocab_size + vocab_size / 32 + 1; }

}  // namespace tessera
