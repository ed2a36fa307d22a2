// A hash table with linear probing over one string of all spellings.
#include "text/tokenizer/vocabulary.h"

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

uint32_t hash_of(std::string_view token) { return static_cast<uint32_t>(std::hash<std::string_view>{}(token)); }

}  // namespace

size_t Vocabulary::slot_of(std::string_view token, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = hash & mask;
  while (slots_[slot].id >= 0 && (slots_[slot].hash != hash || token_of(slots_[slot].id) != token))
    slot = (slot + 1) & mask;
  return slot;
}

bool Vocabulary::add(std::string_view token, int32_t id) {
  const uint32_t hash = hash_of(token);
  Slot& slot = slots_[slot_of(token, hash)];
  if (slot.id >= 0 || token_of(id)) return false;
  slot = {hash, id};
  if (id >= num_ids()) spans_.resize(id + 1);
  spans_[id] = {spellings_.size(), token.size()};
  spellings_ += token;
  max_token_bytes_ = std::max(max_token_bytes_, token.size());

  if (2 * ++num_tokens_ > std::ssize(slots_)) {
    for (const Slot& old : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (old.id >= 0) slots_[slot_of(*token_of(old.id), old.hash)] = old;
    }
  }
  return true;
}

std::optional<int32_t> Vocabulary::id_of(std::string_view token) const {
  const int32_t id = slots_[slot_of(token, hash_of(token))].id;
  return id >= 0 ? std::optional(id) : std::nullopt;
}

std::optional<std::string_view> Vocabulary::token_of(int32_t id) const {
  if (id < 0 || id >= num_ids() || spans_[id].begin == std::string::npos) return std::nullopt;
  return std::string_view(spellings_).substr(spans_[id].begin, spans_[id].size);
}

}  // namespace tessera
