// Where a head's keys and values lie in a page. Keys are transposed, so that a vector holds one element of many keys.
#pragma once

namespace tessera::cpu {
namespace {

template <class T>
struct HeadPage {
  T* keys = nullptr;    // [head size][page_size]
  T* values = nullptr;  // [page_size][head size]
};

// Both pointers are to the token at `offset` in the page.
template <class T>
HeadPage<T> head_page(const KvLayer& cache, Heads heads, int page_size, int64_t page, int kv_head, int64_t offset) {
  const int64_t elements = int64_t{page_size} * heads.size;
  T* keys = static_cast<T*>(cache.data) + (page * heads.num_kv + kv_head) * 2 * elements;
  return {keys + offset, keys + elements + offset * heads.size};
}

}  // namespace
}  // namespace tessera::cpu
