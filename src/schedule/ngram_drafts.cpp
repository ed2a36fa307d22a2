// A call looks at a bounded number of places, so its cost does not grow with the sequence.
#include "schedule/ngram_drafts.h"

#include <utility>

namespace tessera {
namespace {

constexpr int max_places = 32;
constexpr int32_t max_match = 16;

}  // namespace

std::vector<int32_t> NgramDrafts::propose(std::span<const int32_t> tokens, int32_t max_drafts) {
  const auto size = static_cast<int32_t>(tokens.size());
  for (auto place = static_cast<int32_t>(earlier_place_.size()); place <= size; ++place) {
    const uint64_t pair = static_cast<uint64_t>(tokens[place - 2]) << 32 | static_cast<uint32_t>(tokens[place - 1]);
    earlier_place_.push_back(std::exchange(latest_place_[pair], place));
  }

  int32_t best = 0, best_match = 0;
  for (int32_t place = earlier_place_[size], i = 0; place > 0 && i < max_places; place = earlier_place_[place], ++i) {
    int32_t match = 2;
    while (match < max_match && match < place && tokens[place - 1 - match] == tokens[size - 1 - match]) ++match;
    if (match > best_match) {
      best = place;
      best_match = match;
    }
  }

  // A match near the end goes on into the drafts themselves, as a repeating text would.
  std::vector<int32_t> drafts;
  for (int32_t i = 0; best > 0 && i < max_drafts; ++i) {
    const int32_t token = tokens[best + i % (size - best)];
    if (token >= num_ids_) break;
    drafts.push_back(token);
  }
  return drafts;
}

}  // namespace tessera
