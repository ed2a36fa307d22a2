// Whole rows between their stored types and floats: for the KV cache, and for weights as they are loaded.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

// Rounds as convert() does.
inline void store(Bf16* to, Floats vector) {
  using Words = uint32_t __attribute__((vector_size(4 * lanes)));
  using Halves = uint16_t __attribute__((vector_size(2 * lanes)));
  const auto bits = Words(vector);
  const Words nearest = (bits & 0x7fffffff) > 0x7f800000 ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(nearest, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// Stored rows may have any alignment, so whole vectors pass through a copy, and the rest is left to convert().
inline void widen_row(const void* from, DType dtype, int count, float* to) {
  const auto* bytes = static_cast<const std::byte*>(from);
  with_element_type(dtype, [&]<class T>(T) {
    for (; count >= lanes; count -= lanes, bytes += lanes * sizeof(T), to += lanes) {
      T some[lanes];
      std::memcpy(some, bytes, sizeof some);
      store(to, load(some));
    }
  });
  convert(bytes, dtype, to, DType::fp32, count);
}

inline void narrow_row(const float* from, int count, DType dtype, void* to) {
  auto* bytes = static_cast<std::byte*>(to);
  with_element_type(dtype, [&]<class T>(T) {
    for (; count >= lanes; count -= lanes, bytes += lanes * sizeof(T), from += lanes) {
      T some[lanes];
      store(some, load(from));
      std::memcpy(bytes, some, sizeof some);
    }
  });
  convert(from, DType::fp32, bytes, dtype, count);
}

// The inner loop's fixed length is what lets the compiler vectorise it.
[[gnu::flatten]] inline void random_row(uint64_t seed, int32_t row, int32_t column, int count, float deviation,
                                        float* to) {
  for (int done = 0; done < count; done += lanes) {
    float some[lanes];
    for (int i = 0; i < lanes; ++i) some[i] = random_weight(seed, row, column + done + i, deviation);
    store(to + done, load(some), count - done);
  }
}

}  // namespace
}  // namespace tessera::cpu
