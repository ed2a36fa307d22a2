// A ring of shared-memory stages between a TMA producer and wgmma consumers.
#pragma once

#include "tessera/tile/arch/sync.cuh"

namespace tessera::tile::detail {

// Each role walks the ring with a cursor of its own.
template <int num_stages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++stage == num_stages) stage = 0, parity ^= 1;
  }
};

template <int num_stages>
class Ring {
 public:
  // `num_readers` arrivals, one from each reading warp, free a stage, and `num_writers` fill it.
  __device__ void init(int num_readers, int num_writers = 1) {
    for (int stage = 0; stage < num_stages; ++stage) {
      full_[stage].init(num_writers);
      empty_[stage].init(num_readers);
    }
  }

  // Producer: waits for the next stage to be free, and returns it. Its loads must count `bytes` on `full(stage)`.
  __device__ int acquire(Cursor<num_stages>& cursor, int bytes) {
    const int stage = wait_until_free(cursor);
    full_[stage].arrive_expecting(bytes);
    return stage;
  }

  // The same, for a producer whose bytes another announces, or that stores and then arrives on `full(stage)` itself.
  __device__ int wait_until_free(Cursor<num_stages>& cursor) {
    const int stage = cursor.stage;
    empty_[stage].wait(cursor.parity ^ 1);
    cursor.advance();
    return stage;
  }

  // Consumer: waits for the next stage to be loaded, and returns it.
  __device__ int receive(Cursor<num_stages>& cursor) {
    const int stage = cursor.stage;
    full_[stage].wait(cursor.parity);
    cursor.advance();
    return stage;
  }

  // Consumer, by whole warps.
  __device__ void release(int stage) {
    if (threadIdx.x % 32 == 0) empty_[stage].arrive();
  }

  // The same, for a ring that counts every lane as a reader.
  __device__ void release_by_each_lane(int stage) { empty_[stage].arrive(); }

  // The same, for a stage that the producers of `count` consecutive blocks of the cluster write.
  __device__ void release_to_peers(int stage, int first_rank, int count) {
    const int lane = threadIdx.x % 32;
    if (lane < count) empty_[stage].arrive_at_peer(first_rank + lane);
  }

  __device__ Barrier& full(int stage) { return full_[stage]; }

 private:
  Barrier full_[num_stages];
  Barrier empty_[num_stages];
};

}  // namespace tessera::tile::detail
