// Takes sums to D, for every kernel of the public GEMM. A warp puts a chunk of its sums in shared memory, and from
// there one loop serves any arrangement of registers, any output and any epilogue, in little code.
#pragma once

#include "tessera/tile/arch/turns.cuh"
#include "tessera/tile/epilogue/packet.cuh"
#include "tessera/tile/epilogue/steps.cuh"
#include "tessera/tile/gemm/problem.h"
#include "tessera/tile/layout/fragment.h"

namespace tessera::tile::detail {

template <class Sum>
__device__ inline Sum add_sums(Sum a, Sum b) {
  if constexpr (std::is_same_v<Sum, fp16>) {
    return __hadd(a, b);
  } else {
    return a + b;
  }
}

// The padding keeps both put_accumulators() and reads along a row free of bank conflicts.
template <class Sum>
struct alignas(32) SumChunk {
  static constexpr int stride = chunk_stride;

  Sum sums[chunk_rows][stride];

  // `sum(i)` is this lane's at accumulator_coord(lane, i).
  template <class Get>
  __device__ void put_accumulators(Get sum) {
#pragma unroll
    for (int i = 0; i < chunk_rows * chunk_columns / warp_threads; i += 2) {
      const Coord at = accumulator_coord(threadIdx.x % warp_threads, i);
      Packet<Sum, 2>{sum(i), sum(i + 1)}.store(&sums[at.row][at.column]);
    }
  }
};

// `flipped` says that the kernel computes the transpose of the D that the epilogue knows.
template <class SumType, class ScalarType, class Epilogue, bool flipped>
struct Finish {
  using Sum = SumType;
  using Scalar = ScalarType;

  Scalar alpha, beta;
  bool reads_c;
  int32_t num_splits = 1;
  Sum* split_sums = nullptr;       // see SplitSpace
  int32_t* split_turns = nullptr;  // if the split is serial
  int64_t matrix_size = 0;
  int64_t split_stride = 0;  // if it is parallel
  Epilogue epilogue;

  __device__ Scalar scaled(Sum sum) const { return alpha * convert<Scalar>(sum); }

  __device__ auto value(Scalar linear, Coord at, int32_t batch) const {
    return apply_step(epilogue, linear, {flipped ? at.column : at.row, flipped ? at.row : at.column, batch});
  }

  template <class Ops>
  __device__ void store_element(const Ops& ops, Coord at, Sum sum) const {
    Scalar linear = scaled(sum);
    if (reads_c) linear += beta * convert<Scalar>(ops.c.load(at));
    ops.d[at] = convert<typename Ops::D::Value>(value(linear, at, ops.batch));
  }

  // By a whole warp, whose sums are `down` by `across` chunks. `put(i)` fills `chunk` with the one of that number,
  // and is called with constants.
  template <int down, int across, class Ops, class Put>
  __device__ void store_chunks(const Ops& ops, Coord corner, int32_t split, SumChunk<Sum>& chunk, Put put,
                               int count = down * across) const {
    const bool by_runs = holds_runs(ops.d) && (!reads_c || holds_runs(ops.c));
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const Coord origin = corner + Coord{index / across * chunk_rows, index % across * chunk_columns};
      const Coord left = ops.extent - origin;
      if (left.row <= 0 || left.column <= 0) continue;
      __syncwarp();
      put_one<0, down * across>(index, put);
      __syncwarp();
      if (num_splits > 1 && !join_splits(ops, origin, split, chunk)) continue;
      if (by_runs && left.row >= chunk_rows && left.column >= chunk_columns) {
#pragma unroll 1
        for (int first = 0; first < num_runs; first += runs_at_once) store_runs(ops, origin, chunk, first);
      } else if (const int lane = threadIdx.x % warp_threads; lane < left.column) {
#pragma unroll 2
        for (int row = 0; row < min(left.row, chunk_rows); ++row) {
          store_element(ops, origin + Coord{row, lane}, chunk.sums[row][lane]);
        }
      }
    }
  }

 private:
  static constexpr int run = 4, num_runs = chunk_rows * chunk_columns / run / warp_threads;
  // More hide more latency, but the other chunks' sums leave few registers.
  static constexpr int runs_at_once = sizeof(Scalar) > 4 ? 1 : std::is_empty_v<Epilogue> ? 4 : 2;

  __device__ static Coord run_at(int index) {
    const int lane = threadIdx.x % warp_threads;
    return {index * (chunk_rows / num_runs) + lane / (chunk_columns / run), lane % (chunk_columns / run) * run};
  }

  template <class Ref>
  __device__ static bool holds_runs(const Ref& ref) {
    if constexpr (is_plain<Ref>) {
      using Run = Packet<typename RefTraits<Ref>::Value, run>;
      const auto offsets = reinterpret_cast<uintptr_t>(ref.data) | ref.layout.row_stride * sizeof(*ref.data);
      return ref.layout.column_stride == 1 && offsets % Run::alignment == 0;
    } else {
      return false;
    }
  }

  // Registers cannot be indexed.
  template <int begin, int end, class Put>
  __device__ static void put_one(int index, Put put) {
    if constexpr (end - begin == 1) {
      put(begin);
    } else if (index < (begin + end) / 2) {
      put_one<begin, (begin + end) / 2>(index, put);
    } else {
      put_one<(begin + end) / 2, end>(index, put);
    }
  }

  // Returns whether the chunk now holds the whole depth's sums.
  template <class Ops>
  __device__ bool join_splits(const Ops& ops, Coord origin, int32_t split, SumChunk<Sum>& chunk) const {
    const int64_t start = ops.batch * matrix_size + SplitLayout{ops.extent.column}(origin);
    const bool is_serial = split_turns != nullptr, is_last = is_serial && split == num_splits - 1;
    int32_t* const counter = split_turns + start / (chunk_rows * chunk_columns);
    if (is_serial) wait_for_turn(counter, split);
#pragma unroll 2
    for (int index = 0; index < num_runs; ++index) {
      const Coord at = run_at(index);
      Sum *own = &chunk.sums[at.row][at.column],
          *kept = split_sums + split * split_stride + start + at.row * chunk_columns + at.column;
      auto sums = Packet<Sum, run>::load(own);
      if (is_serial && split > 0) {
        const auto earlier = Packet<Sum, run>::load(kept);
#pragma unroll
        for (int i = 0; i < run; ++i) sums[i] = add_sums(earlier[i], sums[i]);
      }
      if (is_last) {
        sums.store(own);
      } else {
        sums.store(kept);
      }
    }
    if (is_serial) end_turn(counter, split);
    return is_last;
  }

  template <class Ops>
  __device__ void store_runs(const Ops& ops, Coord origin, const SumChunk<Sum>& chunk, int first) const {
    if constexpr (is_plain<decltype(ops.d)>) {
      // All loads come first: D may be C, so the compiler moves none of them above a store.
      Packet<Scalar, run> linear[runs_at_once];
#pragma unroll
      for (int index = 0; index < runs_at_once; ++index) {
        const auto sums = Packet<Sum, run>::load(&chunk.sums[run_at(first + index).row][run_at(first + index).column]);
#pragma unroll
        for (int i = 0; i < run; ++i) linear[index][i] = scaled(sums[i]);
      }
      if constexpr (is_plain<decltype(ops.c)>) {
        if (reads_c) {
#pragma unroll
          for (int index = 0; index < runs_at_once; ++index) {
            const auto c = Packet<typename Ops::C::Value, run>::load(run_address(ops.c, origin, first + index));
#pragma unroll
            for (int i = 0; i < run; ++i) linear[index][i] += beta * convert<Scalar>(c[i]);
          }
        }
      }
      Packet<typename Ops::D::Value, run> results[runs_at_once];
#pragma unroll
      for (int index = 0; index < runs_at_once; ++index) {
        Packet<decltype(value(alpha, origin, 0)), run> values;
#pragma unroll
        for (int i = 0; i < run; ++i)
          values[i] = value(linear[index][i], origin + run_at(first + index) + Coord{0, i}, ops.batch);
        results[index] = convert_packet<typename Ops::D::Value>(values);
      }
#pragma unroll
      for (int index = 0; index < runs_at_once; ++index)
        results[index].store(run_address(ops.d, origin, first + index));
    }
  }

  template <class Ref>
  __device__ static auto* run_address(const Ref& ref, Coord origin, int index) {
    const Coord first = origin + run_at(0);
    return ref.data + RowMajor{ref.layout.row_stride}(first) + index * (chunk_rows / num_runs) * ref.layout.row_stride;
  }
};

}  // namespace tessera::tile::detail
