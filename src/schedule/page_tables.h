// Fills, shares and empties the page tables of sequences from one pool, and finds them in its prefix cache.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "schedule/page_layout.h"
#include "schedule/page_pool.h"
#include "schedule/step.h"

namespace tessera {

struct PageTable {
  std::vector<int32_t> pages;    // [page][group], from position 0
  std::vector<Prefix> prefixes;  // one for each leading page that the prefix cache has been told of
};

// The positions that a step writes, of a sequence of `length` tokens.
struct Stretch {
  int32_t begin = 0;
  int32_t end = 0;
  int32_t length = 0;
};

class PageTables {
 public:
  // A list that takes pages which an outstanding step may still use, for `release` when it retires. If null, they go
  // back at once.
  using Later = std::vector<int32_t>*;

  PageTables(PageLayout layout, int32_t num_pages, uint64_t hash_mask);

  int32_t num_available() const { return pool_.num_available(); }
  void release(int32_t page) { pool_.release(page); }

  // Writing. A group without a window takes pages for the whole length at once, so that a chunked prompt cannot run out
  // half way. `copies` are those of the step so far.
  int32_t num_missing(const PageTable& table, Stretch stretch, const std::vector<PageCopy>& copies) const;
  // Allocates the missing pages, and adds a copy of each shared one. The caller releases a copy's source afterwards.
  void fill(PageTable& table, Stretch stretch, std::vector<PageCopy>& copies);
  // How far a sequence that keeps the window of `position` can write, if it has the whole pool.
  int32_t reach(int32_t position, int32_t length) const;

  // Giving back.
  void drop_from(PageTable& table, int32_t position, Later later);
  void drop_behind_window(PageTable& table, int32_t position, Later later);
  bool has_window(const PageTable& table, int32_t position) const;

  // Sharing. These two tables hold nothing until `hold`.
  PageTable start_of(const PageTable& table, int32_t num_tokens) const;
  // The longest run of whole pages from which these tokens can go on.
  PageTable look_up(std::span<const int32_t> tokens, std::string_view salt) const;
  int32_t num_idle(const PageTable& table) const;  // which `hold` would take from those available
  void hold(const PageTable& table);
  // Tells the prefix cache of the pages that these tokens fill.
  void enter(PageTable& table, std::span<const int32_t> tokens, std::string_view salt);
  void evict(const PageTable& table);

 private:
  int32_t index_of(int32_t page, int32_t group) const { return page * num_groups_ + group; }
  int32_t num_wanted(int32_t group, Stretch stretch) const;
  bool is_shared(int32_t page, const std::vector<PageCopy>& copies) const;
  PageKey next_key(const PageTable& table, std::span<const int32_t> tokens, std::string_view salt) const;
  PageKey side_key(const Prefix& prefix, int32_t group) const;
  void drop(int32_t& page, Later later);

  PageLayout layout_;
  int32_t num_groups_;
  int32_t num_pages_;
  PagePool pool_;
  std::vector<int32_t> group_marks_;  // negative, so that they are no sequence's tokens
};

}  // namespace tessera
