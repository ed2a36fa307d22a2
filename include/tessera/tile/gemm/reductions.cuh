// The kernels that read each element once: a matrix times a vector, and the sum of a batch of matrices.
#pragma once

#include "tessera/tile/gemm/simt_core.cuh"

namespace tessera::tile::detail {

// A block takes this many rows of A, and cuts the depth into as many interleaved slices.
inline constexpr int gemv_side = 32;

// One slice of a dot product, 16 bytes of A at a time. Returns how much of the depth that covered, if any.
template <tile::GemmConfig config, class Ops, class Sum>
__device__ inline int32_t dot_by_packets(const Ops& ops, Coord at, int slice, Sum& sum) {
  using A = typename Ops::A::Value;
  using B = typename Ops::B::Value;
  if constexpr (is_plain<decltype(ops.a)> && is_plain<decltype(ops.b)> && sizeof(A) <= sizeof(B)) {
    constexpr int count = 16 / sizeof(A);
    const A* a = &ops.a(at.row, 0);
    const B* b = &ops.b(at.column, 0);
    if (ops.a.layout.column_stride != 1 || ops.b.layout.column_stride != 1 ||
        (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 != 0) {
      return 0;
    }
    const int32_t end = ops.depth / count * count;
#pragma unroll(sizeof(A) == sizeof(B) ? 4 : 1)
    for (int32_t k = slice * count; k < end; k += gemv_side * count) {
      const auto left = Packet<A, count>::load(a + k);
      const auto right = Packet<B, count>::load(b + k);
#pragma unroll
      for (int i = 0; i < count; ++i) multiply_add<config>(sum, convert<Sum>(left[i]), convert<Sum>(right[i]));
    }
    return end;
  } else {
    return 0;
  }
}

// A configuration as a type: nvcc cannot write the host's stub for a kernel that takes one as a value.
template <tile::GemmConfig config>
struct Configured {
  static constexpr tile::GemmConfig value = config;
};

// The lanes of a warp go the way in which A's elements are neighbours.
template <class Config, class Source, class Output>
__global__ void __launch_bounds__(gemv_side* gemv_side)
    gemv_kernel(const __grid_constant__ Source source, const __grid_constant__ Output output, GemmSchedule schedule) {
  using Sum = typename Output::Sum;
  __shared__ Sum sums[gemv_side][gemv_side + 1];
  const GemmWork work = schedule[blockIdx.x];
  const auto ops = source[work.batch];
  bool along_depth = true;
  if constexpr (Source::Operands::A::is_strided) along_depth = runs_along_rows(ops.a.layout);
  const int warp = threadIdx.x / gemv_side, lane = threadIdx.x % gemv_side;
  const int row = along_depth ? warp : lane, slice = along_depth ? lane : warp;

  Sum sum{};
  if (const Coord at = work.origin + Coord{row, 0}; at.row < ops.extent.row) {
#pragma unroll(sizeof(Sum) > 8 ? 2 : 8)
    for (int32_t k = dot_by_packets<Config::value>(ops, at, slice, sum) + slice; k < ops.depth; k += gemv_side) {
      multiply_add<Config::value>(sum, convert<Sum>(ops.a.load({at.row, k})), convert<Sum>(ops.b.load({at.column, k})));
    }
  }
  sums[row][slice] = sum;
  __syncthreads();

  if (const Coord at = work.origin + Coord{lane, 0}; warp == 0 && at.row < ops.extent.row) {
    Sum total{};
#pragma unroll 4
    for (int i = 0; i < gemv_side; ++i) total += sums[lane][i];
    output.store_element(ops, at, total);
  }
}

// Matrices to be added, in order: `count` of them for each product of a batch.
template <class Ref>
struct Addends {
  Ref first;
  int32_t count;
  BatchSpacing spacing;
  int64_t batch_stride;
};

template <class Ref, class Source, class Output>
__global__ void __launch_bounds__(reduction_rows* warp_threads)
    reduction_kernel(Addends<Ref> addends, const __grid_constant__ Source source, const __grid_constant__ Output output,
                     GemmSchedule schedule) {
  using Sum = typename Output::Sum;
  const GemmWork work = schedule[blockIdx.x];
  const Coord at = work.origin + Coord{int(threadIdx.x / warp_threads), int(threadIdx.x % warp_threads)};
  if (at.row >= source.first.extent.row || at.column >= source.first.extent.column) return;
  const Ref first{advance(addends.first.data, work.batch * addends.batch_stride), addends.first.layout};
  Sum sum{};
#pragma unroll 4
  for (int32_t i = 0; i < addends.count; ++i) {
    sum = add_sums(sum, convert<Sum>(batch_member(first, addends.spacing, i).load(at)));
  }
  output.store_element(source[work.batch], at, sum);
}

}  // namespace tessera::tile::detail
