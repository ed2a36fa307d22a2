// A GEMM as its kernels see it, and which block computes what. Both operands are indexed [row or column of D][depth],
// and every layout that can be is Strided, so that kernels serve many callers.
#pragma once

#include <type_traits>

#include "tessera/tile/gemm/arguments.h"
#include "tessera/tile/gemm/schedule.h"
#include "tessera/tile/layout/tensor_view.h"

namespace tessera::tile::detail {

template <class L>
concept StridedLayout = std::is_convertible_v<L, Strided>;

template <class L>
struct Flipped {
  L original;

  TESSERA_HOST_DEVICE constexpr int64_t operator()(Coord at) const { return original({at.column, at.row}); }
};

// `To` is T, or T made const.
template <class To, bool flip, class T, class L>
TESSERA_HOST_DEVICE constexpr auto oriented(const TensorRef<T, L>& ref) {
  if constexpr (StridedLayout<L>) {
    const Strided strides = ref.layout;
    return TensorRef<To, Strided>{ref.data, flip ? Strided{strides.column_stride, strides.row_stride} : strides};
  } else if constexpr (flip) {
    return TensorRef<To, Flipped<L>>{ref.data, {ref.layout}};
  } else {
    return TensorRef<To, L>{ref.data, ref.layout};
  }
}

template <class Ref>
struct RefTraits;

template <class T, class L>
struct RefTraits<TensorRef<T, L>> {
  using Element = T;
  using Value = ValueOf<T>;
  using Layout = L;
  static constexpr bool is_strided = StridedLayout<L>;
};

// Whether its elements have addresses, a stride apart.
template <class Ref>
inline constexpr bool is_plain = RefTraits<Ref>::is_strided && !is_planar<typename RefTraits<Ref>::Element> &&
                                 element_bits<typename RefTraits<Ref>::Value> >= 8;

// What a layout's type says about the direction in which neighbours lie.
enum class Contiguous { along_rows, along_columns, unknown };

template <class L, bool flip = false>
inline constexpr Contiguous contiguous =
    !StridedLayout<L>                                                    ? Contiguous::along_rows
    : std::is_same_v<L, std::conditional_t<flip, ColumnMajor, RowMajor>> ? Contiguous::along_rows
    : std::is_same_v<L, std::conditional_t<flip, RowMajor, ColumnMajor>> ? Contiguous::along_columns
                                                                         : Contiguous::unknown;

TESSERA_HOST_DEVICE constexpr bool runs_along_rows(Strided strides) {
  const auto size = [](int64_t stride) { return stride < 0 ? -stride : stride; };
  return size(strides.column_stride) <= size(strides.row_stride);
}

template <class RefA, class RefB, class RefC, class RefD>
struct Operands {
  using A = RefTraits<RefA>;
  using B = RefTraits<RefB>;
  using C = RefTraits<RefC>;
  using D = RefTraits<RefD>;

  RefA a;
  RefB b;
  RefC c;
  RefD d;
  Coord extent;
  int32_t depth;
  int32_t batch;  // its number there, or among the groups
};

// Kernels write along rows, so a column-major D is computed as its transpose, from B's and A's.
template <bool flip, class A, class B, class D, class C>
TESSERA_HOST_DEVICE constexpr auto operands_of(const GemmGroup<A, B, D, C>& group, int32_t batch = 0) {
  const auto a = oriented<const typename RefTraits<A>::Element, false>(group.a);
  const auto b = oriented<const typename RefTraits<B>::Element, true>(group.b);
  const auto c = oriented<const typename RefTraits<C>::Element, flip>(group.c);
  const auto d = oriented<typename RefTraits<D>::Element, flip>(group.d);
  if constexpr (flip) {
    return Operands<std::decay_t<decltype(b)>, std::decay_t<decltype(a)>, std::decay_t<decltype(c)>,
                    std::decay_t<decltype(d)>>{b, a, c, d, {group.extent.column, group.extent.row}, group.depth, batch};
  } else {
    return Operands<std::decay_t<decltype(a)>, std::decay_t<decltype(b)>, std::decay_t<decltype(c)>,
                    std::decay_t<decltype(d)>>{a, b, c, d, group.extent, group.depth, batch};
  }
}

// One block's piece of work.
struct GemmWork {
  Coord origin;
  int32_t batch = 0;
  int32_t split = 0;
  Range steps;  // of the depth
};

// Rows of D in a band of the TileOrder: about the side of what the chip computes at once.
inline constexpr int band_height = 2048;

// Splits count slowest, so a serial split waits only for blocks that started before it.
struct GemmSchedule {
  Coord tile;
  TileOrder order;
  int32_t num_batches = 1;
  int32_t num_splits = 1;
  int32_t num_steps = 0;

  TESSERA_HOST_DEVICE static constexpr GemmSchedule of(Coord extent, int32_t depth, Coord tile, int32_t step_depth,
                                                       int32_t num_batches = 1, int32_t num_splits = 1) {
    const TileOrder order{ceil_div(extent.row, tile.row), ceil_div(extent.column, tile.column), band_height / tile.row};
    return {tile, order, num_batches, num_splits, ceil_div(depth, step_depth)};
  }

  TESSERA_HOST_DEVICE constexpr int32_t size() const { return order.size() * num_batches * num_splits; }

  TESSERA_HOST_DEVICE constexpr GemmWork operator[](int32_t index) const {
    if (num_batches * num_splits == 1) return {origin(index), 0, 0, {0, num_steps}};
    const int32_t matrix = index / order.size(), split = matrix / num_batches;
    return {origin(index % order.size()), matrix % num_batches, split, even_part(num_steps, split, num_splits)};
  }

 private:
  TESSERA_HOST_DEVICE constexpr Coord origin(int32_t index) const {
    const Coord at = order[index];
    return {at.row * tile.row, at.column * tile.column};
  }
};

template <class T, class L>
TESSERA_HOST_DEVICE constexpr TensorRef<T, L> batch_member(TensorRef<T, L> first, BatchSpacing spacing, int32_t index) {
  if (spacing.pointers != nullptr) return {static_cast<const PointerTo<T>*>(spacing.pointers)[index], first.layout};
  return {advance(first.data, spacing.stride * index), first.layout};
}

// Products of one size.
template <class Ops>
struct Batch {
  using Operands = Ops;
  static constexpr bool is_grouped = false;

  Ops first;
  GemmBatch spacing;

  TESSERA_HOST_DEVICE constexpr Ops operator[](int32_t index) const {
    return {batch_member(first.a, spacing.a, index),
            batch_member(first.b, spacing.b, index),
            batch_member(first.c, spacing.c, index),
            batch_member(first.d, spacing.d, index),
            first.extent,
            first.depth,
            index};
  }

  TESSERA_HOST_DEVICE constexpr GemmSchedule schedule(Coord tile, int32_t step_depth, int32_t num_splits) const {
    return GemmSchedule::of(first.extent, first.depth, tile, step_depth, spacing.count, num_splits);
  }
};

// Products of any sizes, which only the device knows.
template <class Group, bool flip>
struct Groups {
  using Operands = decltype(operands_of<flip>(Group{}));
  static constexpr bool is_grouped = true;

  const Group* groups;
  int32_t count;

  TESSERA_HOST_DEVICE constexpr Operands operator[](int32_t index) const {
    return operands_of<flip>(groups[index], index);
  }
};

// Warps finish their tiles in chunks of this size, which is also how a split's sums lie in the workspace.
inline constexpr int chunk_rows = 16, chunk_columns = 32;
inline constexpr int chunk_stride = 40;   // in shared memory
inline constexpr int reduction_rows = 8;  // of the block that adds parallel splits
using SplitLayout = BlockLinear<chunk_rows, chunk_columns>;

// The workspace holds sums, [parallel split][batch][matrix], and then for a serial split a counter for each chunk.
struct SplitSpace {
  int64_t matrix_size = 0;  // in sums; the same for a matrix and its transpose
  int64_t sums_bytes = 0;
  int64_t counters_bytes = 0;

  static constexpr SplitSpace of(Coord extent, const GemmOptions& options, int64_t sum_bytes) {
    if (options.split.count <= 1 || options.batch.count <= 0 || volume(extent) == 0) return {};
    const int64_t size = round_up<int64_t>(extent.row, chunk_columns) * round_up<int64_t>(extent.column, chunk_columns);
    const int64_t num_sums = size * options.batch.count;
    if (options.split.parallel) return {size, num_sums * options.split.count * sum_bytes, 0};
    return {size, num_sums * sum_bytes, num_sums / (chunk_rows * chunk_columns) * int64_t{sizeof(int32_t)}};
  }

  constexpr size_t bytes() const { return sums_bytes + counters_bytes; }
};

}  // namespace tessera::tile::detail
