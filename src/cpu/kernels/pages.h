// Where a head's keys and values lie in a page. Keys are transposed, so that a vector holds one element of many keys.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

template <class T>
struct HeadPage {
  T* keys = nullptr;            // [head size][page_size]
  T* values = nullptr;          // [page_size][head size]
  std::byte* scales = nullptr;  // in int8 only: [page_size][key, value] floats, of any alignment
};

// The pointers are to the token at `offset` in the page.
template <class T>
HeadPage<T> head_page(const KvLayer& cache, Heads heads, int page_size, int64_t page, int kv_head, int64_t offset) {
  constexpr int scale_bytes = std::is_same_v<T, int8_t> ? 2 * sizeof(float) : 0;
  const int64_t elements = int64_t{page_size} * heads.size;
  T* keys = static_cast<T*>(cache.data) + (page * heads.num_kv + kv_head) * (2 * elements + page_size * scale_bytes);
  return {keys + offset, keys + elements + offset * heads.size,
          reinterpret_cast<std::byte*>(keys + 2 * elements) + offset * scale_bytes};
}

// Calls `visit` with a value of the type that stores a cache's elements.
template <class Visit>
void with_cache_type(DType dtype, const Visit& visit) {
  if (dtype == DType::fp8) return visit(Fp8{});
  return dtype == DType::int8 ? visit(int8_t{}) : with_element_type(dtype, visit);
}

}  // namespace
}  // namespace tessera::cpu
