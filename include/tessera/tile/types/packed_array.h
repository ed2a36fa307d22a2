// A fixed number of elements with no padding between them, aligned so that they move in few instructions.
#pragma once

#include "tessera/tile/types/element.h"

namespace tessera::tile {

template <class T, int count>
struct PackedArray {
  static_assert(count > 0 && !detail::is_planar<T>, "a packed array holds at least one element, and no planar ones");

  static constexpr int num_bytes = storage_bytes<T>(count);

  alignas(T) alignas(num_bytes % 16 == 0 ? 16 : num_bytes & -num_bytes) T storage[num_bytes / sizeof(T)];

  TESSERA_HOST_DEVICE static constexpr int size() { return count; }
  TESSERA_HOST_DEVICE constexpr T operator[](int index) const { return detail::element_at(storage, index); }

  // Unlike a write through a TensorRef this is not atomic, so the array can stay in registers.
  TESSERA_HOST_DEVICE constexpr void set(int index, T value) {
    if constexpr (element_bits<T> >= 8) {
      storage[index] = value;
    } else {
      const int bit = index * element_bits<T>;
      uint8_t& byte = storage[bit / 8].bits;
      byte = static_cast<uint8_t>((byte & ~(T::mask << bit % 8)) | (value.bits & T::mask) << bit % 8);
    }
  }
};

}  // namespace tessera::tile
