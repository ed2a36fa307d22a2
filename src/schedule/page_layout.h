// Which pages a sequence needs, when groups of layers look back over different numbers of keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/portable.h"

namespace tessera {

// In a page table, where a page has been freed or is not needed yet.
inline constexpr int32_t no_page = -1;

// A page holds `page_size` tokens in the layers of one group. All groups draw on one pool.
struct PageLayout {
  int32_t page_size = 0;
  // For each group, how many keys a query sees. Those that see all come first, and have 0.
  std::vector<int32_t> windows{0};

  int32_t num_groups() const { return static_cast<int32_t>(windows.size()); }
  int32_t num_full_groups() const { return static_cast<int32_t>(std::ranges::count(windows, 0)); }
  int32_t widest_window() const { return std::ranges::max(windows); }

  int32_t pages_for(int64_t num_tokens) const { return static_cast<int32_t>(ceil_div<int64_t>(num_tokens, page_size)); }

  // The first of a group's pages that the query at this position reads.
  int32_t first_page(int32_t group, int32_t position) const {
    return windows[group] == 0 ? 0 : std::max(0, position - windows[group] + 1) / page_size;
  }

  // Enough for a sequence of `length` tokens that computes `chunk` of them in a step.
  int64_t pages_needed(int32_t length, int32_t chunk = 1) const {
    const int64_t whole = pages_for(length);
    const int64_t recent = std::min<int64_t>(whole, pages_for(int64_t{widest_window()} + chunk - 1) + 1);
    return num_full_groups() * whole + (num_groups() - num_full_groups()) * recent;
  }
};

}  // namespace tessera
