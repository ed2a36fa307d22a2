// D = epilogue(alpha * A * B + beta * C) on the GPU, for any element types, layouts and sizes. Every call returns once
// its work is in the stream. `Sum` is the type in which products are added: if left out, int32_t for integers, double
// for doubles and otherwise float, or a Complex of it.
#pragma once

#include "tessera/tile/epilogue/steps.cuh"
#include "tessera/tile/gemm/arguments.h"
#include "tessera/tile/gemm/dispatch.cuh"
#include "tessera/tile/layout/tensor_view.h"
#include "tessera/tile/types.h"

namespace tessera::tile {
namespace detail {

template <class View>
concept MatrixView = std::is_same_v<decltype(View::extent), Coord> && requires(View view) { view.ref(); };

}  // namespace detail

// The operands are TensorViews of device memory: A is [m][k], B is [k][n], and C and D are [m][n]. C may be D.
template <GemmConfig config = GemmConfig{}, class Sum = void, detail::MatrixView A, detail::MatrixView B,
          detail::MatrixView C, detail::MatrixView D, class Epilogue = Chain<>>
GemmStatus gemm(const A& a, const B& b, const C& c, const D& d, const GemmOptions& options,
                const Epilogue& epilogue = {}) {
  return detail::run_gemm<config, Sum>(a, b, c, d, options, epilogue, true);
}

// With D as its own C.
template <GemmConfig config = GemmConfig{}, class Sum = void, detail::MatrixView A, detail::MatrixView B,
          detail::MatrixView D, class Epilogue = Chain<>>
GemmStatus gemm(const A& a, const B& b, const D& d, GemmOptions options = {}, const Epilogue& epilogue = {}) {
  if (detail::any_is_set(options.batch.c)) return detail::batch_without_c;
  options.batch.c = options.batch.d;
  return detail::run_gemm<config, Sum>(a, b, d, d, options, epilogue, true);
}

// What gemm() would answer on the current GPU. It runs nothing.
template <GemmConfig config = GemmConfig{}, class Sum = void, detail::MatrixView A, detail::MatrixView B,
          detail::MatrixView C, detail::MatrixView D, class Epilogue = Chain<>>
GemmStatus can_run_gemm(const A& a, const B& b, const C& c, const D& d, const GemmOptions& options = {},
                        const Epilogue& epilogue = {}) {
  return detail::run_gemm<config, Sum>(a, b, c, d, options, epilogue, false);
}

// Zero unless the options have a split. The workspace may hold anything beforehand.
template <class Sum = void, detail::MatrixView A, detail::MatrixView B>
size_t gemm_workspace_bytes(const A& a, const B& b, const GemmOptions& options) {
  using Chosen = detail::SumOf<Sum, decltype(a.load({})), decltype(b.load({}))>;
  const Coord extent{a.extent.row, b.extent.column};
  return detail::SplitSpace::of(extent, options, sizeof(Chosen)).bytes();
}

// Products of different sizes in one launch. `groups` lies in device memory, and the host never reads it.
template <GemmConfig config = GemmConfig{}, class Sum = void, class A, class B, class D, class C,
          class Epilogue = Chain<>>
GemmStatus grouped_gemm(const GemmGroup<A, B, D, C>* groups, int32_t count, const GemmOptions& options = {},
                        const Epilogue& epilogue = {}) {
  using namespace detail;
  using Chosen = SumOf<Sum, typename RefTraits<A>::Value, typename RefTraits<B>::Value>;
  using Scalar = ScalarOf<Chosen, typename RefTraits<C>::Value, typename RefTraits<D>::Value>;
  if constexpr (is_sound<fault_of<config, Chosen, true, A, B, C, D>, is_epilogue<Epilogue, Scalar>>()) {
    if (count < 0 || (count > 0 && groups == nullptr)) return {"The groups are null, or their count is negative."};
    const GemmBatch& batch = options.batch;
    if (batch.count != 1 || any_is_set(batch.a, batch.b, batch.c, batch.d) || options.split.count != 1) {
      return {"A grouped GEMM takes no batch and no split."};
    }
    if (const GemmStatus status = check_factors<Scalar>(options); !status || count == 0) return status;
    constexpr bool flip = contiguous<typename RefTraits<D>::Layout> == Contiguous::along_columns;
    using Group = GemmGroup<A, B, D, C>;
    return launch_gemm<config, flip, Group>(Groups<Group, flip>{groups, count},
                                            make_finish<Chosen, Scalar, flip>(options, epilogue), options.stream, true);
  } else {
    return {};
  }
}

// y = epilogue(alpha * A * x + beta * y), for vectors of consecutive elements. For others, or to conjugate, call gemm()
// with GemmKernel::gemv.
template <class Sum = void, detail::MatrixView A, class X, class Y, class Epilogue = Chain<>>
GemmStatus gemv(const A& a, const X* x, Y* y, const GemmOptions& options = {}, const Epilogue& epilogue = {}) {
  return gemm<GemmConfig{.kernel = GemmKernel::gemv}, Sum>(
      a, TensorView<const X, ColumnMajor>{x, {a.extent.column}, {a.extent.column, 1}},
      TensorView<Y, RowMajor>{y, {1}, {a.extent.row, 1}}, options, epilogue);
}

// D = epilogue(alpha * (the sum of the batch's matrices A, in order) + beta * C). Of the batch, only `count` and `a`
// are given.
template <class Sum = void, detail::MatrixView A, detail::MatrixView C, detail::MatrixView D, class Epilogue = Chain<>>
GemmStatus reduce_batch(const A& a, const C& c, const D& d, const GemmOptions& options, const Epilogue& epilogue = {}) {
  using namespace detail;
  using Chosen = SumOf<Sum, decltype(a.load({})), decltype(a.load({}))>;
  using Scalar = ScalarOf<Chosen, decltype(c.load({})), decltype(d.load({}))>;
  using Group = GemmGroup<decltype(a.ref()), decltype(a.ref()), decltype(d.ref()), decltype(c.ref())>;
  if constexpr (is_sound<fault_of<tile::GemmConfig{}, Chosen, false, decltype(Group::a), decltype(Group::b),
                                  decltype(Group::c), decltype(Group::d)>,
                         is_epilogue<Epilogue, Scalar>>()) {
    if (const GemmStatus status = check_reduction<Scalar>(a, c, d, options); !status || d.size() == 0) return status;
    const auto ops = operands_of<false>(Group{a.ref(), a.ref(), c.ref(), d.ref(), d.extent});
    return launch_reduction(Addends<decltype(ops.a)>{ops.a, options.batch.count, options.batch.a, 0},
                            Batch<std::decay_t<decltype(ops)>>{ops, {}},
                            make_finish<Chosen, Scalar, false>(options, epilogue), options.stream);
  } else {
    return {};
  }
}

}  // namespace tessera::tile
