// Makes Variants.
#pragma once

#include "tessera/tile/gemm.cuh"
#include "variant.h"

namespace tessera::tile::test {

// An operand's element type and layout.
template <class T, class L = RowMajor>
struct Of {
  using Value = ValueOf<T>;
  using Part = detail::PartOf<Value>;

  static TensorView<T, L> view(const Matrix& matrix) {
    TensorView<T, L> view{{}, L::packed(matrix.allocated), matrix.extent};
    if constexpr (std::is_same_v<L, AnyMajor>) view.layout = L::packed(matrix.allocated, matrix.order);
    if constexpr (std::is_same_v<L, Strided>) view.layout = {3, 3 * matrix.allocated.row};
    if constexpr (detail::is_planar<T>) {
      view.data = {reinterpret_cast<Part*>(matrix.data), reinterpret_cast<Part*>(matrix.data + matrix.plane_bytes)};
    } else {
      view.data = reinterpret_cast<T*>(matrix.data);
    }
    return view;
  }

  static Value narrow(Number number) {
    if constexpr (is_complex<Value>) {
      return convert<Value>(number);
    } else {
      return convert<Value>(number.real);
    }
  }

  static constexpr Storage storage{
      element_bits<std::conditional_t<detail::is_planar<T>, Part, Value>>,
      is_integer<Part>,
      is_complex<Value>,
      detail::is_planar<T>,
      [](const Matrix& matrix) { return view(matrix).capacity(); },
      [](const Matrix& matrix, Coord at) { return convert<Number>(view(matrix).load(at)); },
      [](const Matrix& matrix, Coord at, Number number) { view(matrix)[at] = narrow(number); },
      [](Number number) { return convert<Number>(narrow(number)); }};
};

template <class T>
using Rows = Of<T, RowMajor>;
template <class T>
using Columns = Of<T, ColumnMajor>;
template <class T>
using Either = Of<T, AnyMajor>;

struct NoEpilogue {
  static constexpr double epsilon = 0;
  static Chain<> make(const float*, Coord) { return {}; }
  static Number model(Number value, int, Coord, Coord, const float*) { return value; }
};

template <class Sum = void, class Epilogue = NoEpilogue, Entry which = Entry::gemm, class OfC = void>
struct With {
  using SumType = Sum;
  using Steps = Epilogue;
  using C = OfC;
  static constexpr Entry entry = which;
};

template <GemmConfig config, class A, class B, class C, class D, class Extra>
GemmStatus run(const Call& call) {
  using Sum = typename Extra::SumType;
  const Product& first = call.products[0];
  const auto a = A::view(first.a);
  const auto b = B::view(first.b);
  const auto c = C::view(first.c);
  const auto d = D::view(first.d);
  const auto epilogue = Extra::Steps::make(call.terms, first.d.extent);
  if constexpr (Extra::entry == Entry::grouped) {
    using Group = GemmGroup<decltype(a.ref()), decltype(b.ref()), decltype(d.ref()), decltype(c.ref())>;
    auto* groups = static_cast<Group*>(call.scratch);
    for (int i = 0; i < call.count; ++i) {
      const Product& p = call.products[i];
      const Group group{A::view(p.a), B::view(p.b), C::view(p.c), D::view(p.d), p.d.extent, p.a.extent.column};
      cudaMemcpy(groups + i, &group, sizeof(group), cudaMemcpyHostToDevice);
    }
    return grouped_gemm<config, Sum>(groups, call.count, call.options, epilogue);
  } else if constexpr (Extra::entry == Entry::gemv) {
    return gemv<Sum>(a, b.data, d.data, call.options, epilogue);
  } else if constexpr (Extra::entry == Entry::reduction) {
    return reduce_batch<Sum>(a, c, d, call.options, epilogue);
  } else {
    if constexpr (std::is_same_v<C, D>) {
      if (call.in_place) return gemm<config, Sum>(a, b, d, call.options, epilogue);
    }
    const GemmStatus foreseen = can_run_gemm<config, Sum>(a, b, c, d, call.options, epilogue);
    const GemmStatus status = gemm<config, Sum>(a, b, c, d, call.options, epilogue);
    return bool(foreseen) == bool(status) ? status : GemmStatus{"can_run_gemm() and gemm() disagree"};
  }
}

template <GemmConfig config, class A, class B, class D, class Extra = With<>>
bool add(const char* name) {
  using C = std::conditional_t<std::is_void_v<typename Extra::C>, D, typename Extra::C>;
  using Sum = detail::PartOf<detail::SumOf<typename Extra::SumType, typename A::Value, typename B::Value>>;
  constexpr bool is_fp8 = detail::OneOf<typename A::Value, fp8_e4m3, fp8_e5m2>;
  const auto workspace_bytes = [](const Call& call) {
    return gemm_workspace_bytes<typename Extra::SumType>(A::view(call.products[0].a), B::view(call.products[0].b),
                                                         call.options);
  };
  return add_variant({name, Extra::entry, config, A::storage, B::storage, C::storage, D::storage,
                      is_fp8             ? 0x1p-13
                      : sizeof(Sum) == 2 ? 0x1p-10
                      : sizeof(Sum) == 4 ? 0x1p-23
                                         : 0x1p-52,
                      run<config, A, B, C, D, Extra>, workspace_bytes, Extra::Steps::model, Extra::Steps::epsilon});
}

inline constexpr GemmConfig automatic{}, hopper{.kernel = GemmKernel::hopper}, sm80{.kernel = GemmKernel::sm80},
    wmma{.kernel = GemmKernel::wmma}, simt{.kernel = GemmKernel::simt};

// The same kernel with a tile that is quick to compile.
constexpr GemmConfig small(GemmConfig config) {
  config.tile = {64, 64};
  return config;
}

constexpr GemmConfig conjugating(GemmConfig config, bool a, bool b) {
  config.conjugate_a = a, config.conjugate_b = b;
  return config;
}

constexpr GemmConfig xoring(GemmConfig config) {
  config.xor_bits = true;
  return config;
}

}  // namespace tessera::tile::test
