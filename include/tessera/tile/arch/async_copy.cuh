// Copies from global to shared memory that pass through no register: sm_80's cp.async.
#pragma once

#include "tessera/tile/arch/sync.cuh"

namespace tessera::tile::detail {

// What a block may have on every chip with cp.async. L4 and RTX chips offer no more.
inline constexpr int sm80_shared_bytes = 99 * 1024;

// Copies the first `valid_bytes` and zeroes the rest. Both addresses are multiples of `bytes`; with no valid bytes,
// `from` is not read.
template <int bytes = 16>
__device__ inline void copy_async(void* to, const void* from, int valid_bytes = bytes) {
  static_assert(bytes == 4 || bytes == 8 || bytes == 16, "cp.async moves 4, 8 or 16 bytes");
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                 "n"(bytes), "r"(valid_bytes)
                 : "memory");
  }
}

// Closes a group of this thread's copies, which may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last `pending` groups. Other threads see the bytes after a barrier.
template <int pending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

}  // namespace tessera::tile::detail
