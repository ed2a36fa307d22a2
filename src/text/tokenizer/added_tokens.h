// Finds the tokens that are matched whole in the text, before it is split into words.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/pattern.h"

namespace tessera {

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool single_word = false;  // does not match next to a letter, a digit or an underscore
  bool lstrip = false;       // takes the spaces before it along
  bool rstrip = false;       // takes the spaces after it along
  bool normalized = false;   // is looked for after normalization
  bool special = false;
};

class AddedTokenMatcher {
 public:
  // An added token, or the text between two.
  struct Segment {
    std::optional<int32_t> id;
    std::string_view text;
  };

  void add(const AddedToken& token);

  // The leftmost match wins, and the longest of those. No segment of text is empty.
  std::vector<Segment> split(std::string_view text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;
  bool stands_alone(std::string_view text, size_t begin, size_t end) const;

  // A trie whose root is node 0.
  std::unordered_map<uint64_t, size_t> children_;  // by node << 8 | byte
  std::vector<std::optional<AddedToken>> token_at_node_{1};
  std::array<bool, 256> opens_token_{};
  Pattern word_character_ = Pattern::regex(R"([\w\p{Join_Control}])");
};

}  // namespace tessera
