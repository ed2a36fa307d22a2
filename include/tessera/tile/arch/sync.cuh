// Hopper's ways to wait: within a block, across a cluster, and for the kernel before.
#pragma once

#include <cstdint>

namespace tessera::tile::detail {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same place in the shared memory of block `rank` of this cluster.
__device__ inline uint32_t peer_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Through a shuffle, so that the compiler knows that the whole warp agrees and keeps what follows in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(0xffffffff, static_cast<int>(threadIdx.x) / 32, 0); }

// The block's dynamic shared memory, for whole warps. The shuffle keeps its address in a register: otherwise every
// turn of a loop builds it anew from the block's rank, which is slow to read.
template <class Shared>
__device__ inline Shared& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(0xffffffff, shared_address(dynamic_memory), 0)));
}

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// An mbarrier. A phase ends when all its arrivals and expected bytes are in.
class Barrier {
 public:
  __device__ void init(int num_arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(num_arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_at_peer(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. Debug builds fault on a null address after some seconds instead
  // of hanging. printf or assert here would serialise every wgmma around it, and a trap makes ptxas ignore setmaxnreg.
  __device__ void wait(uint32_t parity) {
#ifdef NDEBUG
    while (!try_wait(parity)) {
    }
#else
    for (const long long start = clock64(); !try_wait(parity);) {
      if (clock64() - start > 10'000'000'000) asm volatile("st.global.u32 [%0], 0;" ::"l"(uint64_t{0}));
    }
#endif
  }

  // The same question, answered at once.
  __device__ bool has_ended(uint32_t parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done != 0;
  }

 private:
  __device__ bool try_wait(uint32_t parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done != 0;
  }

  uint64_t state_;
};

// Stores four values in block `rank`'s shared memory, and counts their 16 bytes on its barrier.
__device__ inline void send_to_peer(float4* to, const float* values, Barrier& barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   peer_address(to, rank)),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(peer_address(&barrier, rank))
               : "memory");
}

// Between initialising barriers and the block or cluster barrier that announces them.
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Between ordinary writes to shared memory and the barrier after which TMA or wgmma touches it.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Named barriers, for some of a block's warps. Id 0 is __syncthreads().
__device__ inline void sync_threads(int id, int num_threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

// For a barrier at which the whole block meets from different places in the code.
__device__ inline void meet_threads(int id, int num_threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

__device__ inline void arrive_threads(int id, int num_threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

// The cluster barrier, in halves. It does not publish this thread's writes.
__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// Programmatic dependent launch. The next kernel may start once every block has allowed it, and must not touch what
// earlier kernels read or write until it has waited. Every kernel waits, so one wait covers all that came before.
// Code for earlier chips has neither instruction, and so must never be launched to overlap.
#if __CUDA_ARCH__ >= 900
__device__ inline void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
__device__ inline void allow_next_kernel() {}
__device__ inline void wait_for_previous_kernel() {}
#endif

// Moves registers between warpgroups. Each role must be one branch of a single `if`.
template <int count>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

}  // namespace tessera::tile::detail
