// `rope_store`.
#pragma once

#include "cpu/kernels/norm.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/rows.h"

namespace tessera::cpu {
namespace {

inline void normalize_and_rotate(const RopeStore& op, const Norm& norm, int64_t token, float* head) {
  if (norm.gain != nullptr) normalize(head, norm, op.heads.size, head);
  if (op.angles.data == nullptr) return;
  const int half = op.angles.num_columns / 2;
  const int distance = op.pair_distance != 0 ? op.pair_distance : half;
  const float* cos = row_of(op.angles, token);
  const float* sin = cos + half;
  for (int done = 0; done < half; done += distance, head += 2 * distance, cos += distance, sin += distance) {
    int i = 0;
    for (; i + lanes <= distance; i += lanes) {
      const Floats a = load(head + i);
      const Floats b = load(head + distance + i);
      store(head + i, a * load(cos + i) - b * load(sin + i));
      store(head + distance + i, b * load(cos + i) + a * load(sin + i));
    }
    for (; i < distance; ++i) {
      const float a = head[i];
      const float b = head[distance + i];
      head[i] = a * cos[i] - b * sin[i];
      head[distance + i] = b * cos[i] + a * sin[i];
    }
  }
}

// A key or a value as the cache holds it. In int8 its own scale goes to `scale`.
template <class T>
void narrow(const float* head, int size, DType dtype, float layer_scale, T* to, void* scale) {
  if constexpr (std::is_same_v<T, int8_t>) {
    const float own_scale = symmetric_scale(largest_magnitude(head, size), false);
    encode(head, size, Codes::int8, {own_scale}, reinterpret_cast<uint8_t*>(to));
    std::memcpy(scale, &own_scale, sizeof own_scale);
  } else if constexpr (std::is_same_v<T, Fp8>) {
    encode(head, size, Codes::fp8, {layer_scale}, reinterpret_cast<uint8_t*>(to));
  } else {
    narrow_row(head, size, dtype, to);
  }
}

template <class T>
void rope_store_token(const RopeStore& op, int64_t token) {
  const int32_t slot = op.batch.slots[op.cache.group * op.batch.num_tokens + token];
  if (slot < 0) return;
  const auto [num_query, num_kv, size] = op.heads;
  const int page_size = op.batch.page_size;
  float* qkv = row_of(op.qkv, token);
  for (int head = 0; head < num_query; ++head) normalize_and_rotate(op, op.query_norm, token, qkv + head * size);
  for (int head = 0; head < num_kv; ++head) {
    const HeadPage<T> page = head_page<T>(op.cache, op.heads, page_size, slot / page_size, head, slot % page_size);
    float key[max_head_size];
    T narrow_key[max_head_size];
    widen(qkv + (num_query + head) * size, key, size);
    normalize_and_rotate(op, op.key_norm, token, key);
    narrow(key, size, op.cache.dtype, op.cache.key_scale, narrow_key, page.scales);
    for (int i = 0; i < size; ++i) page.keys[i * page_size] = narrow_key[i];
    narrow(qkv + (num_query + num_kv + head) * size, size, op.cache.dtype, op.cache.value_scale, page.values,
           page.scales + sizeof(float));
  }
}

inline void rope_store(const Context& context, const RopeStore& op) {
  // Tokens of one page share the cache lines of its keys, so a low cost keeps neighbours on one thread.
  for_each_row(*context.pool, op.batch.num_tokens, op.heads.size * op.heads.num_kv, [&](int64_t token) {
    with_cache_type(op.cache.dtype, [&]<class T>(T) { rope_store_token<T>(op, token); });
  });
}

}  // namespace
}  // namespace tessera::cpu
