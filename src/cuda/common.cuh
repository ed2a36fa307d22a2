// What the back end's kernels share: launching, dispatch on the element type, wide accesses and reductions.
#pragma once

#include "cuda/kernels.h"
#include "tessera/tile/arch/launch.cuh"
#include "tessera/tile/arch/numeric.cuh"
#include "tessera/tile/arch/sync.cuh"

namespace tessera::cuda {

using namespace tile;
using namespace tile::detail;

template <class Kernel, class... Arguments>
void enqueue(Queue& queue, const char* doing, Kernel kernel, Launch how, const Arguments&... arguments) {
  how.stream = queue.stream();
  how.overlap = queue.next_overlaps();
  check(launch(kernel, how, arguments...), doing);
}

// Calls `function.operator()<T>()` with the C++ type of a 16-bit dtype.
template <class Function>
void with_half(DType dtype, Function function) {
  if (dtype == DType::bf16) {
    function.template operator()<bf16>();
  } else {
    function.template operator()<fp16>();
  }
}

template <class T>
__device__ inline T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

// Eight neighbouring elements, moved 16 bytes at a time.
struct Eight {
  float values[8];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void operator+=(const Eight& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += other[i];
  }
};

__device__ inline Eight load_eight(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

template <Half T>
__device__ inline Eight load_eight(const T* from) {
  const uint4 bits = *reinterpret_cast<const uint4*>(from);
  const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y), c = unpack<T>(bits.z), d = unpack<T>(bits.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

__device__ inline void store_eight(float* to, const Eight& x) {
  reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
}

template <Half T>
__device__ inline void store_eight(T* to, const Eight& x) {
  *reinterpret_cast<uint4*>(to) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each aligned run of `lanes` lanes; all of them get the result.
template <class T, class Combine>
__device__ inline T reduce_lanes(T value, int lanes, Combine combine) {
  for (int step = lanes / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(0xffffffff, value, step));
  return value;
}

// Over the block, in a fixed order; every thread gets the result. Zero must be `combine`'s identity.
template <class T, class Combine>
__device__ inline T reduce_block(T value, Combine combine) {
  __shared__ T of_warp[32];
  const int lane = threadIdx.x % 32;
  value = reduce_lanes(value, 32, combine);
  __syncthreads();
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / 32 ? of_warp[lane] : T{}, 32, combine);
}

}  // namespace tessera::cuda
