// The GEMM by its definition, to check kernels against.
#pragma once

#include "tessera/tile/reference/elementwise.h"

namespace tessera::tile {

template <class Scalar>
struct ReferenceOptions {
  Scalar alpha = convert<Scalar>(1);
  Scalar beta = convert<Scalar>(0);  // at 0, C is not read
  bool conjugate_a = false;
  bool conjugate_b = false;
  bool xor_bits = false;  // 1-bit operands: count the bits that differ, not those set in both
};

// One element of A·B, without α: A is rows x depth and B is depth x columns. Operands are converted to `Accumulator`,
// and their products are added in order.
template <class Accumulator, class A, class LA, class B, class LB, class Scalar = Accumulator>
TESSERA_HOST_DEVICE Accumulator reference_product(TensorView<A, LA> a, TensorView<B, LB> b, Coord at,
                                                  const ReferenceOptions<Scalar>& options = {}) {
  Accumulator sum{};
  for (int32_t k = 0; k < a.extent.column; ++k) {
    auto x = convert<Accumulator>(a.load({at.row, k})), y = convert<Accumulator>(b.load({k, at.column}));
    if (options.conjugate_a) x = conjugate(x);
    if (options.conjugate_b) y = conjugate(y);
    sum = sum + (element_bits<A> == 1 && options.xor_bits ? convert<Accumulator>(x == y ? 0 : 1) : Accumulator(x * y));
  }
  return sum;
}

namespace detail {

// The pattern whose elements are those of α·A·B + β·C.
template <class Accumulator, class Scalar, class A, class B, class C>
struct GemmPattern {
  A a;
  B b;
  C c;
  ReferenceOptions<Scalar> options;

  TESSERA_HOST_DEVICE Scalar operator()(Coord at, int64_t) const {
    const Scalar product = options.alpha * convert<Scalar>(reference_product<Accumulator>(a, b, at, options));
    return options.beta == Scalar{} ? product : Scalar(product + options.beta * convert<Scalar>(c.load(at)));
  }
};

template <class Accumulator, class Scalar, class A, class B, class C>
auto gemm_pattern(A a, B b, C c, Coord extent, const ReferenceOptions<Scalar>& options) {
  require_extent("the reference GEMM's A", a.extent, {extent.row, a.extent.column});
  require_extent("the reference GEMM's B", b.extent, {a.extent.column, extent.column});
  if (!(options.beta == Scalar{})) require_extent("the reference GEMM's C", c.extent, extent);
  if (options.xor_bits && element_bits<decltype(a.load({}))> != 1) {
    throw Error("xor_bits is for operands of uint1_t. Leave it false for other types.");
  }
  return GemmPattern<Accumulator, Scalar, A, B, C>{a, b, c, options};
}

}  // namespace detail

// D = α·A·B + β·C, where α and β are applied in `Scalar`. C may be D.
template <class Accumulator, class Scalar = Accumulator, class A, class B, class C, class D>
void reference_gemm(A a, B b, C c, D d, const ReferenceOptions<std::type_identity_t<Scalar>>& options = {}) {
  fill(d, detail::gemm_pattern<Accumulator>(a, b, c, d.extent, options));
}

}  // namespace tessera::tile
