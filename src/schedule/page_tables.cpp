// Group 0's pages form the prefix cache's chain. Another group's page hangs off the link of the same tokens, so it is
// found even if those before it, which its window has left behind, are gone.
#include "schedule/page_tables.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace tessera {

PageTables::PageTables(PageLayout layout, int32_t num_pages, uint64_t hash_mask)
    : layout_(std::move(layout)),
      num_groups_(layout_.num_groups()),
      num_pages_(num_pages),
      pool_(num_pages, hash_mask) {
  for (int32_t group = 0; group < num_groups_; ++group) group_marks_.push_back(-group);
}

int32_t PageTables::num_wanted(int32_t group, Stretch stretch) const {
  return layout_.pages_for(layout_.windows[group] == 0 ? std::max(stretch.length, stretch.end) : stretch.end);
}

// Copies come before the forward pass, so the last holder of a page may write to it in the same step.
bool PageTables::is_shared(int32_t page, const std::vector<PageCopy>& copies) const {
  const int32_t num_others = pool_.num_holders(page) - 1;
  return num_others > 0 && num_others > std::ranges::count(copies, page, &PageCopy::from);
}

int32_t PageTables::num_missing(const PageTable& table, Stretch stretch, const std::vector<PageCopy>& copies) const {
  const int32_t first = stretch.begin / layout_.page_size;
  const bool is_part_filled = stretch.begin % layout_.page_size != 0;
  int32_t count = 0;
  for (int32_t group = 0; group < num_groups_; ++group) {
    if (is_part_filled && is_shared(table.pages[index_of(first, group)], copies)) ++count;
    for (int32_t page = first, end = num_wanted(group, stretch); page < end; ++page) {
      const int32_t index = index_of(page, group);
      if (index >= std::ssize(table.pages) || table.pages[index] == no_page) ++count;
    }
  }
  return count;
}

void PageTables::fill(PageTable& table, Stretch stretch, std::vector<PageCopy>& copies) {
  const int32_t first = stretch.begin / layout_.page_size;
  const int32_t size = index_of(num_wanted(0, stretch), 0);
  if (size > std::ssize(table.pages)) table.pages.resize(size, no_page);
  for (int32_t group = 0; group < num_groups_; ++group) {
    if (stretch.begin % layout_.page_size != 0) {
      int32_t& part_filled = table.pages[index_of(first, group)];
      if (is_shared(part_filled, copies)) {
        copies.push_back({.from = part_filled, .to = pool_.allocate()});
        part_filled = copies.back().to;
      } else {
        pool_.evict(part_filled);  // after a truncation, the cache may know it by the tokens that it had
      }
    }
    for (int32_t page = first, end = num_wanted(group, stretch); page < end; ++page) {
      int32_t& entry = table.pages[index_of(page, group)];
      if (entry == no_page) entry = pool_.allocate();
    }
  }
}

int32_t PageTables::reach(int32_t position, int32_t length) const {
  int64_t end = std::numeric_limits<int32_t>::max();
  if (layout_.windows.back() == 0) return static_cast<int32_t>(end);
  const int32_t num_full = layout_.num_full_groups();
  const int64_t share = (num_pages_ - num_full * layout_.pages_for(length)) / (num_groups_ - num_full);
  for (int32_t group = num_full; group < num_groups_; ++group) {
    end = std::min(end, (layout_.first_page(group, position) + share) * layout_.page_size);
  }
  return static_cast<int32_t>(end);
}

void PageTables::drop(int32_t& page, Later later) {
  if (page == no_page) return;
  if (later != nullptr) {
    later->push_back(page);
  } else {
    pool_.release(page);
  }
  page = no_page;
}

// Last page first, so that the prefix cache evicts a sequence from its end.
void PageTables::drop_from(PageTable& table, int32_t position, Later later) {
  table.prefixes.resize(std::min<size_t>(table.prefixes.size(), position / layout_.page_size));
  for (; std::ssize(table.pages) > index_of(layout_.pages_for(position), 0); table.pages.pop_back()) {
    drop(table.pages.back(), later);
  }
}

void PageTables::drop_behind_window(PageTable& table, int32_t position, Later later) {
  for (int32_t group = 0; group < num_groups_; ++group) {
    for (int32_t page = layout_.first_page(group, position) - 1;
         page >= 0 && table.pages[index_of(page, group)] != no_page; --page) {
      drop(table.pages[index_of(page, group)], later);
    }
  }
}

bool PageTables::has_window(const PageTable& table, int32_t position) const {
  for (int32_t group = 0; group < num_groups_; ++group) {
    const int32_t page = layout_.first_page(group, position);
    if (page < layout_.pages_for(position) && table.pages[index_of(page, group)] == no_page) return false;
  }
  return true;
}

PageTable PageTables::start_of(const PageTable& table, int32_t num_tokens) const {
  return {{table.pages.begin(), table.pages.begin() + index_of(layout_.pages_for(num_tokens), 0)}, table.prefixes};
}

PageTable PageTables::look_up(std::span<const int32_t> tokens, std::string_view salt) const {
  PageTable table;
  int32_t num_usable = 0;
  std::vector<int32_t> unbroken_from(num_groups_);
  for (int32_t page = 0; page < std::ssize(tokens) / layout_.page_size; ++page) {
    const auto link = pool_.find(next_key(table, tokens, salt));
    if (!link) break;
    table.pages.push_back(link->page);
    table.prefixes.push_back(link->prefix);
    bool is_usable = true;
    for (int32_t group = 1; group < num_groups_; ++group) {
      const auto hit = pool_.find(side_key(link->prefix, group));
      table.pages.push_back(hit ? hit->page : no_page);
      if (!hit) unbroken_from[group] = page + 1;
      is_usable &= unbroken_from[group] <= layout_.first_page(group, (page + 1) * layout_.page_size);
    }
    if (is_usable) num_usable = page + 1;
  }
  table.pages.resize(index_of(num_usable, 0));
  table.prefixes.resize(num_usable);
  for (int32_t group = 0; group < num_groups_; ++group) {
    for (int32_t page = 0; page < layout_.first_page(group, num_usable * layout_.page_size); ++page) {
      table.pages[index_of(page, group)] = no_page;
    }
  }
  return table;
}

int32_t PageTables::num_idle(const PageTable& table) const {
  const auto is_idle = [this](int32_t page) { return page != no_page && pool_.num_holders(page) == 0; };
  return static_cast<int32_t>(std::ranges::count_if(table.pages, is_idle));
}

void PageTables::hold(const PageTable& table) {
  for (const int32_t page : table.pages) {
    if (page != no_page) pool_.hold(page);
  }
}

void PageTables::enter(PageTable& table, std::span<const int32_t> tokens, std::string_view salt) {
  for (auto page = static_cast<int32_t>(table.prefixes.size()); page < std::ssize(tokens) / layout_.page_size; ++page) {
    const int32_t* pages = &table.pages[index_of(page, 0)];
    if (pages[0] == no_page) return;
    table.prefixes.push_back(pool_.enter(pages[0], next_key(table, tokens, salt)));
    for (int32_t group = 1; group < num_groups_; ++group) {
      if (pages[group] != no_page) pool_.enter(pages[group], side_key(table.prefixes.back(), group));
    }
  }
}

void PageTables::evict(const PageTable& table) {
  for (const int32_t page : table.pages) {
    if (page != no_page) pool_.evict(page);
  }
}

// Of the first page that `prefixes` does not cover.
PageKey PageTables::next_key(const PageTable& table, std::span<const int32_t> tokens, std::string_view salt) const {
  tokens = tokens.subspan(table.prefixes.size() * layout_.page_size, layout_.page_size);
  if (table.prefixes.empty()) return {.salt = salt, .tokens = tokens};
  return {.parent = table.prefixes.back(), .tokens = tokens};
}

PageKey PageTables::side_key(const Prefix& prefix, int32_t group) const {
  return {.parent = prefix, .tokens = std::span(group_marks_).subspan(group, 1)};
}

}  // namespace tessera
