// Token spellings and their ids, looked up either way.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tessera {

class Vocabulary {
 public:
  // Bounds the table that a corrupt id could ask for.
  static constexpr int32_t max_ids = 1 << 22;

  Vocabulary() = default;
  // A copy's tokens_ would point into the original.
  Vocabulary(Vocabulary&&) = default;
  Vocabulary& operator=(Vocabulary&&) = default;

  void reserve(size_t num_tokens) { ids_.reserve(num_tokens); }

  void add(std::string_view token, int32_t id) {
    if (id >= num_ids()) tokens_.resize(id + 1);
    tokens_[id] = &ids_.insert_or_assign(std::string(token), id).first->first;
    max_token_bytes_ = std::max(max_token_bytes_, token.size());
  }

  std::optional<int32_t> id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<std::string_view> token_of(int32_t id) const {
    if (id < 0 || id >= num_ids() || tokens_[id] == nullptr) return std::nullopt;
    return *tokens_[id];
  }

  int32_t num_tokens() const { return static_cast<int32_t>(ids_.size()); }
  int32_t num_ids() const { return static_cast<int32_t>(tokens_.size()); }
  size_t max_token_bytes() const { return max_token_bytes_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::vector<const std::string*> tokens_;  // keys of ids_; null for an id without a token
  size_t max_token_bytes_ = 0;
};

}  // namespace tessera
