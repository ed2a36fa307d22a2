// A page is held, evictable (cached with no holder) or free. The hash only finds a candidate; the key confirms it.
#include "schedule/page_pool.h"

#include <algorithm>
#include <numeric>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tessera {

PagePool::PagePool(int32_t num_pages, uint64_t hash_mask) : hash_mask_(hash_mask), pages_(num_pages), free_(num_pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int32_t PagePool::allocate() {
  if (free_.empty()) evict(evictable_.front());
  const int32_t page = free_.back();
  free_.pop_back();
  pages_[page].num_holders = 1;
  return page;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].num_holders++ == 0) evictable_.erase(pages_[page].place);
}

void PagePool::release(int32_t page) {
  Page& state = pages_[page];
  if (--state.num_holders > 0) return;
  if (state.entry) {
    state.place = evictable_.insert(evictable_.end(), page);
  } else {
    free_.push_back(page);
  }
}

std::optional<CachedPage> PagePool::find(const PageKey& key) const {
  const auto found = page_by_hash_.find(hash_of(key));
  if (found == page_by_hash_.end()) return std::nullopt;
  const Entry& entry = *pages_[found->second].entry;
  if (entry.parent_serial != key.parent.serial || entry.salt != key.salt ||
      !std::ranges::equal(entry.tokens, key.tokens)) {
    return std::nullopt;
  }
  return CachedPage{found->second, entry.prefix};
}

Prefix PagePool::enter(int32_t page, const PageKey& key) {
  if (const auto same = find(key)) return same->prefix;
  const Prefix prefix{hash_of(key), ++last_serial_};
  // What stands at this hash is a collision, or followed a parent that has since been evicted.
  if (const auto other = page_by_hash_.find(prefix.hash); other != page_by_hash_.end()) evict(other->second);
  evict(page);
  pages_[page].entry = Entry{prefix, key.parent.serial, std::string(key.salt), {key.tokens.begin(), key.tokens.end()}};
  page_by_hash_.emplace(prefix.hash, page);
  return prefix;
}

void PagePool::evict(int32_t page) {
  Page& state = pages_[page];
  if (!state.entry) return;
  page_by_hash_.erase(state.entry->prefix.hash);
  state.entry.reset();
  if (state.num_holders == 0) {
    evictable_.erase(state.place);
    free_.push_back(page);
  }
}

uint64_t PagePool::hash_of(const PageKey& key) const {
  const uint64_t seed = XXH64(key.salt.data(), key.salt.size(), key.parent.hash);
  return XXH64(key.tokens.data(), key.tokens.size_bytes(), seed) & hash_mask_;
}

}  // namespace tessera
