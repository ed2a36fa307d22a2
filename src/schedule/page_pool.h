// Hands out KV pages, counts their holders, and keeps full ones findable by the tokens that led to them.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tessera {

// Names a run of whole pages of tokens from position 0. The default is the empty run.
struct Prefix {
  uint64_t hash = 0;
  uint64_t serial = 0;  // never reused, so equal serials mean equal tokens whatever the hash does
};

// What a full page holds: `tokens`, after the prefix `parent`.
struct PageKey {
  Prefix parent;
  std::string_view salt;  // only a sequence's first page needs it: the others inherit it through the parent
  std::span<const int32_t> tokens;
};

struct CachedPage {
  int32_t page = 0;
  Prefix prefix;  // up to the page's end
};

class PagePool {
 public:
  // Tests narrow `hash_mask` to make hashes collide.
  explicit PagePool(int32_t num_pages, uint64_t hash_mask = ~uint64_t{0});

  // Pages that nobody holds, cached or not.
  int32_t num_available() const { return static_cast<int32_t>(free_.size() + evictable_.size()); }
  int32_t num_holders(int32_t page) const { return pages_[page].num_holders; }

  // Takes an available page: an uncached one if there is any, else the cached one that has been idle longest.
  int32_t allocate();
  void hold(int32_t page);
  void release(int32_t page);

  std::optional<CachedPage> find(const PageKey& key) const;
  // Enters a held page, unless another with the same contents is there already.
  Prefix enter(int32_t page, const PageKey& key);
  // Takes a page out of the prefix cache, if it is there.
  void evict(int32_t page);

 private:
  struct Entry {
    Prefix prefix;
    uint64_t parent_serial = 0;
    std::string salt;
    std::vector<int32_t> tokens;
  };

  struct Page {
    int32_t num_holders = 0;
    std::optional<Entry> entry;
    std::list<int32_t>::iterator place;  // in `evictable_`, while it has an entry and no holder
  };

  uint64_t hash_of(const PageKey& key) const;

  uint64_t hash_mask_;
  std::vector<Page> pages_;
  std::vector<int32_t> free_;     // a stack, so that memory already touched is used first
  std::list<int32_t> evictable_;  // longest idle first
  std::unordered_map<uint64_t, int32_t> page_by_hash_;
  uint64_t last_serial_ = 0;
};

}  // namespace tessera
