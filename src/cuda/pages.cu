// Copies pages of the KV cache, in every layer at once.
#include "cuda/common.cuh"

namespace tessera::cuda {
namespace {

constexpr int threads = 256;
constexpr int unroll = 4;  // loads that a thread has in flight

// The grid is (copies, pieces of a page, caches).
__global__ void __launch_bounds__(threads) copy_pages_kernel(CopyPages op) {
  wait_for_previous_kernel();
  std::byte* cache = static_cast<std::byte*>(op.first_cache) + blockIdx.z * op.cache_stride_bytes;
  const auto* from = reinterpret_cast<const uint4*>(cache + op.pairs[2 * blockIdx.x] * op.page_bytes);
  auto* to = reinterpret_cast<uint4*>(cache + op.pairs[2 * blockIdx.x + 1] * op.page_bytes);
  const int64_t size = op.page_bytes / sizeof(uint4), first = blockIdx.y * threads * unroll + threadIdx.x;
  uint4 held[unroll];
#pragma unroll
  for (int i = 0; i < unroll; ++i) {
    if (first + i * threads < size) held[i] = from[first + i * threads];
  }
#pragma unroll
  for (int i = 0; i < unroll; ++i) {
    if (first + i * threads < size) to[first + i * threads] = held[i];
  }
}

}  // namespace

void copy_pages(Queue& queue, const CopyPages& op) {
  if (op.num_copies == 0) return;
  const auto num_pieces = static_cast<int>(ceil_div<int64_t>(op.page_bytes, threads * unroll * sizeof(uint4)));
  enqueue(queue, "copying pages", copy_pages_kernel,
          {.grid = dim3(op.num_copies, num_pieces, op.num_caches), .threads = threads}, op);
  queue.fence();  // attention reads old keys without waiting
}

}  // namespace tessera::cuda
