// Parses tokenizer.json without building a tree for its vocabulary and merges, which would double the time to load.
#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/bpe.h"

namespace tessera {

struct ModelTables {
  Vocabulary vocabulary;
  std::vector<MergeRule> merges;
};

// Fills `tree` with the rest of the file, in which the object model.vocab and the array model.merges are left empty.
ModelTables parse_tokenizer_file(std::string_view text, std::string_view source, SortedJson& tree);

}  // namespace tessera
