// A few neighbouring values, which move in as few instructions as their size allows.
#pragma once

#include "tessera/tile/arch/device.cuh"
#include "tessera/tile/arch/numeric.cuh"
#include "tessera/tile/types.h"

namespace tessera::tile::detail {

template <class T, int count>
struct Packet {
  static constexpr int bytes = sizeof(T) * count, alignment = bytes < 16 ? bytes : 16;

  alignas(alignment) T values[count];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ const T& operator[](int index) const { return values[index]; }

  __device__ static Packet load(const void* from) {
    const Words words = *static_cast<const Words*>(from);
    Packet packet;
    memcpy(static_cast<void*>(&packet), &words, bytes);
    return packet;
  }

  __device__ void store(void* to) const {
    Words words;
    memcpy(&words, this, bytes);
    *static_cast<Words*>(to) = words;
  }

 private:
  // As plain words: the compiler moves some classes a member at a time.
  struct alignas(alignment) Words {
    uint32_t words[bytes / 4];
  };
};

// convert() for each, through the instructions that round several at once.
template <class To, class From, int count>
__device__ inline Packet<To, count> convert_packet(const Packet<From, count>& from) {
  [[maybe_unused]] const auto of_words = [&](auto word) {
    Packet<uint32_t, sizeof(To) * count / 4> words;
#pragma unroll
    for (int i = 0; i < int{sizeof(words)} / 4; ++i) words[i] = word(from.values + i * (4 / sizeof(To)));
    return Packet<To, count>::load(&words);
  };
  if constexpr (std::is_same_v<From, float> && Half<To> && compiled_arch >= 800) {
    return of_words([](const float* v) { return pack<To>(v[0], v[1]); });
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, fp8_e4m3>) {
    return of_words([](const float* v) { return pack_fp8(v[0], v[1], v[2], v[3]); });
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, int8_t>) {
    return of_words([](const float* v) { return pack_int8(v[0], v[1], v[2], v[3]); });
  } else {
    Packet<To, count> to;
#pragma unroll
    for (int i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
    return to;
  }
}

// Part 0 is the real one.
template <class T>
__device__ inline auto part_of(T value, int index) {
  if constexpr (is_complex<T>) {
    return index == 0 ? value.real : value.imag;
  } else {
    return value;
  }
}

}  // namespace tessera::tile::detail
