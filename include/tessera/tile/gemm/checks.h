// What is wrong with a GEMM's run-time arguments, if anything. None of this needs a GPU.
#pragma once

#include "tessera/tile/gemm/plan.h"
#include "tessera/tile/gemm/problem.h"

namespace tessera::tile::detail {

// Leaves room to round an extent up to whole tiles, and to load a few steps ahead.
inline constexpr int32_t max_gemm_extent = INT32_MAX - 8191;
inline constexpr int32_t max_split_count = 1024;

template <class Scalar>
constexpr Scalar scalar_as(GemmScalar value) {
  if constexpr (is_complex<Scalar>) {
    return convert<Scalar>(Complex<double>{value.real, value.imag});
  } else {
    return convert<Scalar>(value.real);
  }
}

template <class Scalar>
constexpr GemmStatus check_factors(const GemmOptions& options) {
  const GemmScalar factors[] = {options.alpha, options.beta};
  for (const GemmScalar factor : factors) {
    if (!is_complex<Scalar> && factor.imag != 0) return {"alpha and beta must be real, since D is."};
    if (is_integer<PartOf<Scalar>> &&
        (convert<int32_t>(factor.real) != factor.real || convert<int32_t>(factor.imag) != factor.imag)) {
      return {"alpha and beta must be 32-bit whole numbers, since D is int32_t. Use a Scale epilogue for a fraction."};
    }
  }
  return {};
}

template <class T>
constexpr bool is_null(T* data) {
  return data == nullptr;
}

template <class T>
constexpr bool is_null(PlanarPointer<T> data) {
  return data.real == nullptr || data.imag == nullptr;
}

template <class T, class L>
constexpr GemmStatus check_operand(const TensorView<T, L>& view, BatchSpacing spacing, int32_t count) {
  if (view.extent.row < 0 || view.extent.column < 0 || view.extent.row > max_gemm_extent ||
      view.extent.column > max_gemm_extent) {
    return {"An operand's rows and columns must each number from 0 to 2,147,475,456."};
  }
  if (spacing.pointers != nullptr && spacing.stride != 0)
    return {"A batch's operand has a stride or pointers, not both."};
  if (spacing.stride % 8 * element_bits<ValueOf<T>> % 8 != 0) {
    return {"A batch's stride must be a whole number of bytes."};
  }
  if (view.size() > 0 && count > 0 && spacing.pointers == nullptr && is_null(view.data)) {
    return {"An operand's data is null."};
  }
  return {};
}

// Only the plain mistakes: a stride shorter than the lines that it separates, or a stride of zero.
constexpr bool overlaps_itself(Strided strides, Coord extent) {
  const auto collide = [](int64_t near, int32_t near_count, int64_t far, int32_t far_count) {
    return near_count > 1 && (near == 0 || (near == 1 && far_count > 1 && far > -near_count && far < near_count));
  };
  return volume(extent) > 0 && (collide(strides.column_stride, extent.column, strides.row_stride, extent.row) ||
                                collide(strides.row_stride, extent.row, strides.column_stride, extent.column));
}

template <class Scalar, class C, class D>
constexpr GemmStatus check_output(const C& c, const D& d, const GemmOptions& options, int32_t count) {
  const GemmBatch& batch = options.batch;
  if (batch.count < 0) return {"A batch's count cannot be negative."};
  if (const GemmStatus status = check_factors<Scalar>(options); !status) return status;
  if (const GemmStatus status = check_operand(d, batch.d, count); !status) return status;
  if (options.beta.real != 0 || options.beta.imag != 0) {
    if (c.extent != d.extent) return {"C must have D's rows and columns, unless beta is 0."};
    if (const GemmStatus status = check_operand(c, batch.c, count); !status) return status;
  }
  if constexpr (StridedLayout<decltype(d.layout)>) {
    if (overlaps_itself(d.layout, d.extent)) return {"D's stride is too short, so that its elements overlap."};
  }
  if (count > 1 && d.size() > 0 && batch.d.stride == 0 && batch.d.pointers == nullptr) {
    return {"Each product of a batch needs a D of its own: set batch.d."};
  }
  return {};
}

// Kernels number their tiles, and the steps of their splits, in 32 bits.
constexpr bool is_countable(Coord extent, Coord tile, int32_t batch_count, int32_t split_count) {
  const int64_t num_tiles = int64_t{ceil_div(extent.row, tile.row)} * ceil_div(extent.column, tile.column);
  return static_cast<double>(num_tiles) * batch_count * split_count <= 1 << 30 &&
         int64_t{ceil_div(extent.column, tile.column)} * (band_height / tile.row) <= INT32_MAX;
}

inline constexpr GemmStatus too_many_tiles{"D has too many tiles for one call. Cut it, or the batch, into parts."};

template <class Sum, class Scalar, class A, class B, class C, class D>
GemmStatus check_arguments(const A& a, const B& b, const C& c, const D& d, const GemmOptions& options) {
  const int32_t count = options.batch.count, num_splits = options.split.count;
  if (const GemmStatus status = check_output<Scalar>(c, d, options, count); !status) return status;
  if (const GemmStatus status = check_operand(a, options.batch.a, count); !status) return status;
  if (const GemmStatus status = check_operand(b, options.batch.b, count); !status) return status;
  if (a.extent.column != b.extent.row) return {"A must have as many columns as B has rows."};
  if (d.extent != Coord{a.extent.row, b.extent.column}) return {"D must have A's rows and B's columns."};
  if (num_splits < 1 || num_splits > max_split_count ||
      int64_t{ceil_div(a.extent.column, 8)} * num_splits > INT32_MAX) {
    return {"A split's count must be from 1 to 1,024, and times the depth under 17 billion."};
  }
  if (num_splits > 1 && !is_countable(d.extent, {reduction_rows, chunk_columns}, count, num_splits))
    return too_many_tiles;
  const size_t needed = SplitSpace::of(d.extent, options, sizeof(Sum)).bytes();
  if (needed > 0 && (options.workspace == nullptr || options.workspace_bytes < needed)) {
    return {"A split needs a workspace of gemm_workspace_bytes()."};
  }
  if (needed > 0 && reinterpret_cast<uintptr_t>(options.workspace) % 16 != 0) {
    return {"The workspace's address must be a multiple of 16."};
  }
  return {};
}

inline constexpr GemmStatus batch_without_c{"batch.c needs a C."};

template <class... Spacing>
constexpr bool any_is_set(Spacing... spacing) {
  return ((spacing.stride != 0 || spacing.pointers != nullptr) || ...);
}

template <class Scalar, class A, class C, class D>
GemmStatus check_reduction(const A& a, const C& c, const D& d, const GemmOptions& options) {
  const GemmBatch& batch = options.batch;
  if (any_is_set(batch.b, batch.c, batch.d)) return {"A reduction's batch has only a count and an A."};
  if (options.split.count != 1) return {"A reduction takes no split."};
  if (const GemmStatus status = check_output<Scalar>(c, d, options, 1); !status) return status;
  if (const GemmStatus status = check_operand(a, batch.a, batch.count); !status) return status;
  if (a.extent != d.extent) return {"A must have D's rows and columns."};
  return is_countable(d.extent, {reduction_rows, chunk_columns}, 1, 1) ? GemmStatus{} : too_many_tiles;
}

}  // namespace tessera::tile::detail
