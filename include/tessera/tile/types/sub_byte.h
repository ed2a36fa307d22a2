// Integers narrower than a byte. In memory they are packed, the first element in the lowest bits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tessera/detail/portable.h"

namespace tessera::tile {
namespace detail {

// One value, in the low bits of a byte. A pointer to it points at packed bytes.
template <int width, bool is_signed>
struct SubByte {
  static constexpr int mask = (1 << width) - 1;

  uint8_t bits;

  SubByte() = default;
  // Keeps the low bits, as a cast between integers does. convert() saturates.
  TESSERA_HOST_DEVICE constexpr explicit SubByte(int value) : bits(static_cast<uint8_t>(value & mask)) {}

  TESSERA_HOST_DEVICE constexpr operator int() const {
    constexpr int sign = is_signed ? 1 << (width - 1) : 0;
    return ((bits & mask) ^ sign) - sign;
  }
};

}  // namespace detail

// CUDA has taken the names int4, uint4 and uint1 for its vectors.
using int4_t = detail::SubByte<4, true>;
using uint4_t = detail::SubByte<4, false>;
using uint1_t = detail::SubByte<1, false>;

// The bits that an element takes in memory.
template <class T>
inline constexpr int element_bits = 8 * sizeof(T);
template <int width, bool is_signed>
inline constexpr int element_bits<detail::SubByte<width, is_signed>> = width;
template <int width, bool is_signed>
inline constexpr int element_bits<const detail::SubByte<width, is_signed>> = width;

template <class T>
TESSERA_HOST_DEVICE constexpr int64_t storage_bytes(int64_t num_elements) {
  return ceil_div(num_elements * element_bits<T>, 8);
}

namespace detail {

// What indexing gives in place of a `T&`.
template <class T>
struct SubByteRef {
  T* byte;
  int shift;

  TESSERA_HOST_DEVICE constexpr operator T() const { return T(byte->bits >> shift); }
  TESSERA_HOST_DEVICE constexpr explicit operator int() const { return T(byte->bits >> shift); }

  // On the device, threads may write neighbours in one byte at the same time.
  TESSERA_HOST_DEVICE const SubByteRef& operator=(T value) const {
    const uint32_t field = T::mask << shift, ones = (value.bits & T::mask) << shift;
#ifdef __CUDA_ARCH__
    // Through an opaque integer: nvcc 13.0 emits broken code for __isLocal() of a class's pointer that a loop advances.
    auto address = reinterpret_cast<uintptr_t>(byte);
    asm("" : "+l"(address));
    const int lead = address % 4;
    if (auto* word = reinterpret_cast<uint32_t*>(address - lead); !__isLocal(word)) {
      atomicAnd(word, ~(field << 8 * lead));
      atomicOr(word, ones << 8 * lead);
      return *this;
    }
#endif
    byte->bits = static_cast<uint8_t>((byte->bits & ~field) | ones);
    return *this;
  }

  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): copies the element, not the reference
  TESSERA_HOST_DEVICE const SubByteRef& operator=(const SubByteRef& other) const { return *this = other.operator T(); }
};

}  // namespace detail
}  // namespace tessera::tile
