// Comparisons, sums and norms of host tensors of any types and layouts, all taken in fp64.
#pragma once

#include <cmath>

#include "tessera/tile/reference/elementwise.h"

namespace tessera::tile {
namespace detail {

template <class T, class L>
Complex<double> nth_wide(TensorView<T, L> view, int64_t index) {
  return convert<Complex<double>>(view.load(nth_coord(index, view.extent)));
}

inline double magnitude(Complex<double> value) {
  return value.imag == 0 ? std::abs(value.real) : std::hypot(value.real, value.imag);
}

// Once NaN, always NaN.
inline double larger(double most, double value) { return value > most || std::isnan(value) ? value : most; }

}  // namespace detail

// An element matches if |actual - expected| <= absolute + relative * |expected|. An infinity matches only itself, and
// NaN matches nothing.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

template <class C>
struct Comparison {
  int64_t num_mismatches = 0;
  C first_mismatch{};
  double max_error = 0;

  explicit operator bool() const { return num_mismatches == 0; }
};

template <class T, class L, class ExpectedT, class ExpectedL>
Comparison<CoordOf<L>> compare(TensorView<T, L> actual, TensorView<ExpectedT, ExpectedL> expected,
                               Tolerance tolerance = {}) {
  detail::require_extent("the tensor to compare", actual.extent, expected.extent);
  Comparison<CoordOf<L>> result;
  for (int64_t index = 0, size = actual.size(); index < size; ++index) {
    const Complex<double> got = detail::nth_wide(actual, index), wanted = detail::nth_wide(expected, index);
    if (got == wanted) continue;
    const double error = detail::magnitude(got - wanted);
    result.max_error = detail::larger(result.max_error, error);
    if (std::isfinite(error) && error <= tolerance.absolute + tolerance.relative * detail::magnitude(wanted)) continue;
    if (result.num_mismatches++ == 0) result.first_mismatch = detail::nth_coord(index, actual.extent);
  }
  return result;
}

// Whether extents and values are the same.
template <class T, class L, class OtherT, class OtherL>
bool equal(TensorView<T, L> a, TensorView<OtherT, OtherL> b) {
  return a.extent == b.extent && static_cast<bool>(compare(a, b));
}

// A double, or a Complex<double> for a complex tensor.
template <class T, class L>
auto sum(TensorView<T, L> view) {
  Complex<double> total{};
  for (int64_t index = 0, size = view.size(); index < size; ++index) total += detail::nth_wide(view, index);
  if constexpr (is_complex<ValueOf<T>>) {
    return total;
  } else {
    return total.real;
  }
}

// The Frobenius norm.
template <class T, class L>
double norm(TensorView<T, L> view) {
  double total = 0;
  for (int64_t index = 0, size = view.size(); index < size; ++index) {
    total = std::hypot(total, detail::magnitude(detail::nth_wide(view, index)));
  }
  return total;
}

// The Frobenius norm of a - b.
template <class T, class L, class OtherT, class OtherL>
double norm_of_difference(TensorView<T, L> a, TensorView<OtherT, OtherL> b) {
  detail::require_extent("the tensor to subtract", b.extent, a.extent);
  double total = 0;
  for (int64_t index = 0, size = a.size(); index < size; ++index) {
    total = std::hypot(total, detail::magnitude(detail::nth_wide(a, index) - detail::nth_wide(b, index)));
  }
  return total;
}

// The largest magnitude.
template <class T, class L>
double max_norm(TensorView<T, L> view) {
  double most = 0;
  for (int64_t index = 0, size = view.size(); index < size; ++index) {
    most = detail::larger(most, detail::magnitude(detail::nth_wide(view, index)));
  }
  return most;
}

}  // namespace tessera::tile
