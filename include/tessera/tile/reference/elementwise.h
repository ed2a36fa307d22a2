// Fills, copies and other operations on each element of host tensors. Results are stored through convert().
#pragma once

#include <string>

#include "tessera/error.h"
#include "tessera/tile/layout/tensor_view.h"
#include "tessera/tile/reference/patterns.h"

namespace tessera::tile {
namespace detail {

template <Coordinate C>
std::string text_of(C extent) {
  std::string text = std::to_string(extent[0]);
  for (int axis = 1; axis < C::rank; ++axis) text.append(" x ").append(std::to_string(extent[axis]));
  return text;
}

template <Coordinate C>
void require_extent(const char* what, C given, C needed) {
  if (given == needed) return;
  throw Error(std::string(what) + " is " + text_of(given) + ", but must be " + text_of(needed) +
              ". Pass a view of that extent.");
}

struct Same {
  TESSERA_HOST_DEVICE constexpr auto operator()(auto value) const { return value; }
};

}  // namespace detail

// Functions for transform() that the device can call too. Both operands have one type.
namespace elementwise {

#define TESSERA_ELEMENTWISE(Name, op)                               \
  struct Name {                                                     \
    template <class T>                                              \
    TESSERA_HOST_DEVICE constexpr auto operator()(T a, T b) const { \
      return a op b;                                                \
    }                                                               \
  }
TESSERA_ELEMENTWISE(Add, +);
TESSERA_ELEMENTWISE(Subtract, -);
TESSERA_ELEMENTWISE(Multiply, *);
TESSERA_ELEMENTWISE(Divide, /);
#undef TESSERA_ELEMENTWISE

}  // namespace elementwise

// `pattern` is one of patterns.h, or any function of a coordinate and an index.
template <class T, class L, class Pattern>
void fill(TensorView<T, L> out, const Pattern& pattern) {
  auto value_at = detail::pattern_for<ValueOf<T>>(pattern);
  for (int64_t index = 0, size = out.size(); index < size; ++index) {
    const auto at = detail::nth_coord(index, out.extent);
    out[at] = convert<ValueOf<T>>(value_at(at, index));
  }
}

// out[at] = function(inputs[at]...). `out` may be one of the inputs.
template <class T, class L, class Function, class... Ts, class... Ls>
void transform(TensorView<T, L> out, const Function& function, TensorView<Ts, Ls>... inputs) {
  (detail::require_extent("an input of transform()", inputs.extent, out.extent), ...);
  fill(out, [&](CoordOf<L> at, int64_t) { return function(inputs.load(at)...); });
}

// Between any layouts and types.
template <class T, class L, class FromT, class FromL>
void copy(TensorView<T, L> out, TensorView<FromT, FromL> in) {
  transform(out, detail::Same{}, in);
}

}  // namespace tessera::tile
