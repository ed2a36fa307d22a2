// Epilogues: what a GEMM does to each alpha * sum + beta * c before it rounds it to D's type. An epilogue is any object
// whose const call operator takes the value, or the value and its OutputIndex, and returns the new one. It is copied to
// the device and called there, once for each element of D and for no other.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tessera/tile/types.h"

namespace tessera::tile {

struct OutputIndex {
  int32_t row = 0;
  int32_t column = 0;
  int32_t batch = 0;  // or group
};

namespace detail {

template <class T>
concept NotVoid = !std::is_void_v<T>;

template <class Step, class Value>
concept is_epilogue = requires(const Step step, Value value, OutputIndex at) {
  { step(value, at) } -> NotVoid;
} || requires(const Step step, Value value) {
  { step(value) } -> NotVoid;
};

template <class Step, class Value>
  requires is_epilogue<Step, Value>
TESSERA_HOST_DEVICE auto apply_step(const Step& step, Value value, OutputIndex at) {
  if constexpr (requires { step(value, at); }) {
    return step(value, at);
  } else {
    return step(value);
  }
}

// The type in which a step combines its value with an element: the value's, unless that would drop a fraction.
template <class Value, class Element>
using Combined = std::conditional_t<is_integer<Value> && !is_integer<Element>,
                                    std::conditional_t<std::is_same_v<Element, double>, double, float>, Value>;

template <class Value>
using Fractional = std::conditional_t<std::is_same_v<Value, double>, double, float>;

template <bool adds, class Value, class Element>
TESSERA_HOST_DEVICE auto combine(Value value, Element element) {
  using Result = Combined<Value, Element>;
  return adds ? convert<Result>(value) + convert<Result>(element) : convert<Result>(value) * convert<Result>(element);
}

}  // namespace detail

// Applies its steps in order. With none, it changes nothing.
template <class... Steps>
struct Chain {
  template <class Value>
  TESSERA_HOST_DEVICE Value operator()(Value value) const {
    return value;
  }
};

template <class First, class... Rest>
struct Chain<First, Rest...> {
  First first;
  Chain<Rest...> rest;

  TESSERA_HOST_DEVICE constexpr Chain(First step, Rest... others) : first(step), rest{others...} {}

  template <class Value>
  TESSERA_HOST_DEVICE auto operator()(Value value, OutputIndex at) const
      -> decltype(detail::apply_step(rest, detail::apply_step(first, value, at), at)) {
    return detail::apply_step(rest, detail::apply_step(first, value, at), at);
  }
};

template <class... Steps>
Chain(Steps...) -> Chain<Steps...>;

// Steps with a vector in device memory, which has an element for each column of D, or for each row.
#define TESSERA_VECTOR_STEP(Name, adds, axis)                                         \
  template <class T>                                                                  \
  struct Name {                                                                       \
    const T* values = nullptr;                                                        \
    int64_t batch_stride = 0;                                                         \
                                                                                      \
    template <class Value>                                                            \
    TESSERA_HOST_DEVICE auto operator()(Value value, OutputIndex at) const {          \
      return detail::combine<adds>(value, values[at.batch * batch_stride + at.axis]); \
    }                                                                                 \
  };                                                                                  \
  template <class T>                                                                  \
  Name(const T*, int64_t = 0) -> Name<T>;
TESSERA_VECTOR_STEP(AddColumnBias, true, column)
TESSERA_VECTOR_STEP(AddRowBias, true, row)
TESSERA_VECTOR_STEP(ScaleColumns, false, column)
TESSERA_VECTOR_STEP(ScaleRows, false, row)
#undef TESSERA_VECTOR_STEP

template <class T>
struct Scale {
  T factor;

  template <class Value>
  TESSERA_HOST_DEVICE auto operator()(Value value) const {
    return detail::combine<false>(value, factor);
  }
};

template <class T>
Scale(T) -> Scale<T>;

// Adds a TensorRef or a TensorView of D's extent, which may be D itself.
template <class Matrix>
struct AddResidual {
  Matrix matrix;
  int64_t batch_stride = 0;

  template <class Value>
  TESSERA_HOST_DEVICE auto operator()(Value value, OutputIndex at) const {
    const int64_t offset = at.batch * batch_stride + matrix.layout({at.row, at.column});
    const decltype(matrix.load({})) element = detail::element_at(matrix.data, offset);
    return detail::combine<true>(value, element);
  }
};

template <class Matrix>
AddResidual(Matrix, int64_t = 0) -> AddResidual<Matrix>;

// NaN passes through this and every activation.
template <class T>
struct Clamp {
  T low, high;

  template <class Value>
  TESSERA_HOST_DEVICE auto operator()(Value value) const {
    using Result = detail::Combined<Value, T>;
    const Result x = convert<Result>(value), least = convert<Result>(low), most = convert<Result>(high);
    return x < least ? least : x > most ? most : x;
  }
};

template <class T>
Clamp(T, T) -> Clamp<T>;

struct Relu {
  template <class Value>
  TESSERA_HOST_DEVICE Value operator()(Value value) const {
    return value < 0 ? 0 : value;
  }
};

struct Sigmoid {
  template <class Value, class Real = detail::Fractional<Value>>
  TESSERA_HOST_DEVICE Real operator()(Value value) const {
    return 1 / (1 + exp(-convert<Real>(value)));
  }
};

struct Silu {
  template <class Value, class Real = detail::Fractional<Value>>
  TESSERA_HOST_DEVICE Real operator()(Value value) const {
    return convert<Real>(value) * Sigmoid{}(value);
  }
};

struct Tanh {
  template <class Value, class Real = detail::Fractional<Value>>
  TESSERA_HOST_DEVICE Real operator()(Value value) const {
    return tanh(convert<Real>(value));
  }
};

// The exact one, with erf.
struct Gelu {
  template <class Value, class Real = detail::Fractional<Value>>
  TESSERA_HOST_DEVICE Real operator()(Value value) const {
    const Real x = convert<Real>(value);
    return x / 2 * (1 + erf(x * Real(0.70710678118654752)));
  }
};

}  // namespace tessera::tile
