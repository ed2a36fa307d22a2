// Token spellings and their ids, looked up either way. Flat tables: cache misses are most of the time to load.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

class Vocabulary {
 public:
  // Bounds the table that a corrupt id could ask for.
  static constexpr int32_t max_ids = 1 << 22;

  // False, and nothing changes, if the token or the id is taken.
  bool add(std::string_view token, int32_t id);

  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;

  int32_t num_tokens() const { return num_tokens_; }
  int32_t num_ids() const { return static_cast<int32_t>(spans_.size()); }
  size_t max_token_bytes() const { return max_token_bytes_; }

 private:
  struct Span {
    size_t begin = std::string::npos;  // npos for an id without a token
    size_t size = 0;
  };
  struct Slot {
    uint32_t hash = 0;
    int32_t id = -1;
  };

  // Where the token is in slots_, or the empty slot where it would go.
  size_t slot_of(std::string_view token, uint32_t hash) const;

  std::string spellings_;
  std::vector<Span> spans_;     // into spellings_, by id
  std::vector<Slot> slots_{2};  // open addressing: a power of two in size, at most half full
  int32_t num_tokens_ = 0;
  size_t max_token_bytes_ = 0;
};

}  // namespace tessera
