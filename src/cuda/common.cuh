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

// The same for any type of activations. Only the sm_80 path runs fp32.
template <class Function>
void with_activations(DType dtype, Function function) {
  if constexpr (compiled_path == Path::sm80) {
    if (dtype == DType::fp32) return function.template operator()<float>();
  }
  with_half(dtype, function);
}

template <class T>
__device__ inline T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

// Neighbouring elements that one thread moves together. A warp's accesses are whole sectors when each thread moves 16
// bytes or fewer.
template <int count>
struct Packet {
  static_assert(count == 4 || count == 8);
  float values[count];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void operator+=(const Packet& other) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += other[i];
  }

  __device__ static Packet load(const float* from) {
    Packet x;
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + i);
      x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
    return x;
  }

  template <Half T>
  __device__ static Packet load(const T* from) {
    const Pairs bits = *reinterpret_cast<const Pairs*>(from);
    Packet x;
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const float2 two = unpack<T>(bits.pairs[i / 2]);
      x[i] = two.x, x[i + 1] = two.y;
    }
    return x;
  }

  template <class T>
  __device__ static Packet load_past_l1(const T* from) {
    using Word = std::conditional_t<count * sizeof(T) == 8, uint2, uint4>;
    Word words[count * sizeof(T) / sizeof(Word)];
#pragma unroll
    for (int i = 0; i < sizeof words / sizeof(Word); ++i) words[i] = __ldcg(reinterpret_cast<const Word*>(from) + i);
    alignas(16) T elements[count];
    memcpy(elements, words, sizeof words);
    return load(elements);
  }

  __device__ void store(float* to) const {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      *reinterpret_cast<float4*>(to + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  }

  template <Half T>
  __device__ void store(T* to) const {
    Pairs bits;
#pragma unroll
    for (int i = 0; i < count; i += 2) bits.pairs[i / 2] = pack<T>(values[i], values[i + 1]);
    *reinterpret_cast<Pairs*>(to) = bits;
  }

  // Stores the codes of factor * values at a column of a row. Unless `real`, it only computes them.
  __device__ void store_codes(const Matrix& codes, int64_t row, int column, float factor, bool real = true) const {
    uint32_t fours[count / 4];
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const float a = values[i] * factor, b = values[i + 1] * factor, c = values[i + 2] * factor,
                  d = values[i + 3] * factor;
      fours[i / 4] = codes.dtype == DType::fp8 ? pack_fp8(a, b, c, d) : pack_int8(a, b, c, d);
      asm volatile("" : "+r"(fours[i / 4]));
    }
    if (!real) return;
    uint8_t* to = row_of<uint8_t>(codes, row) + column;
    if constexpr (count == 4) {
      *reinterpret_cast<uint32_t*>(to) = fours[0];
    } else {
      *reinterpret_cast<uint2*>(to) = {fours[0], fours[1]};
    }
  }

  // A NaN gives infinity, so that it survives in the scale: int8 has no code for it.
  __device__ float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) largest = fmaxf(largest, fminf(fabsf(values[i]), INFINITY));
    return largest;
  }

 private:
  struct alignas(2 * count) Pairs {
    uint32_t pairs[count / 2];
  };
};

using Four = Packet<4>;
using Eight = Packet<8>;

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

// Of floats that are not negative, whose bits are in the same order.
struct MaxMagnitude {};

__device__ inline float reduce_lanes(float value, int /*a whole warp's*/, MaxMagnitude) {
  return __uint_as_float(__reduce_max_sync(0xffffffff, __float_as_uint(value)));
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

// For a block that holds one row: records the row's scale, and gives the factor that makes its codes. `largest` is the
// greatest magnitude that this thread holds.
__device__ inline float scale_row(const QuantizedRows& quantized, int row, float largest, bool real = true) {
  if (quantized.fixed_scale != 0) return fast_reciprocal(quantized.fixed_scale);
  const float scale = symmetric_scale(reduce_block(largest, MaxMagnitude{}), quantized.codes.dtype == DType::fp8);
  if (real && threadIdx.x == 0) quantized.scales[row] = scale;
  return fast_reciprocal(scale);
}

}  // namespace tessera::cuda
