// Guesses a sequence's next tokens from what followed its last few tokens before, in the prompt or the output.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace tessera {

class NgramDrafts {
 public:
  // Ids from `num_ids` on, such as virtual tokens, are never proposed.
  explicit NgramDrafts(int32_t num_ids) : num_ids_(num_ids) {}

  // Up to `max_drafts` tokens, or none if the last two tokens never came together before. The longest match wins, and
  // then the latest. `tokens` must extend those of the call before; only the new ones are indexed.
  std::vector<int32_t> propose(std::span<const int32_t> tokens, int32_t max_drafts);

 private:
  int32_t num_ids_;
  // A place is the index of the token that follows a pair. Those of equal pairs are chained, latest first, to 0.
  std::unordered_map<uint64_t, int32_t> latest_place_;
  std::vector<int32_t> earlier_place_{0, 0};
};

}  // namespace tessera
