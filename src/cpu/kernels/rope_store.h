// `rope_store`.
#pragma once

#include "cpu/kernels/norm.h"
#include "cpu/kernels/pages.h"

namespace tessera::cpu {
namespace {

inline void normalize_and_rotate(const RopeStore& op, const Norm& norm, int64_t token, float* head) {
  if (norm.gain != nullptr) normalize(head, norm, op.heads.size, head);
  if (op.angles.data == nullptr) return;
  const float* angles = row_of(op.angles, token);
  const int half = op.heads.size / 2;
  for (int i = 0; i < half; i += lanes) {
    const int count = half - i;
    const Floats cos = load(angles + i, count);
    const Floats sin = load(angles + half + i, count);
    const Floats a = load(head + i, count);
    const Floats b = load(head + half + i, count);
    store(head + i, a * cos - b * sin, count);
    store(head + half + i, b * cos + a * sin, count);
  }
}

template <class T>
void rope_store_token(const RopeStore& op, int64_t token) {
  const int32_t slot = op.batch.slots[token];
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
    convert(key, DType::fp32, narrow_key, op.cache.dtype, size);
    copy_strided(narrow_key, 1, page.keys, page_size, op.cache.dtype, size);
    convert(qkv + (num_query + num_kv + head) * size, DType::fp32, page.values, op.cache.dtype, size);
  }
}

inline void rope_store(const Context& context, const RopeStore& op) {
  // Tokens of one page share the cache lines of its keys, so a low cost keeps neighbours on one thread.
  for_each_row(*context.pool, op.batch.num_tokens, op.heads.size * op.heads.num_kv, [&](int64_t token) {
    with_element_type(op.cache.dtype, [&]<class T>(T) { rope_store_token<T>(op, token); });
  });
}

}  // namespace
}  // namespace tessera::cpu
