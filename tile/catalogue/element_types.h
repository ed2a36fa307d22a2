// The C++ type behind each ElementType.
#pragma once

#include <tuple>
#include <utility>

#include "tessera/tile/catalogue.h"
#include "tessera/tile/layout/tensor_view.h"
#include "tessera/tile/types.h"

namespace tessera::tile::detail {

// In the enumeration's order.
using ElementTypes = std::tuple<double, float, tf32, fp16, bf16, fp8_e4m3, fp8_e5m2, int32_t, int8_t, uint8_t, int4_t,
                                uint4_t, uint1_t, Complex<float>, Complex<double>>;

template <ElementType type>
using TypeOf = std::tuple_element_t<static_cast<size_t>(type), ElementTypes>;

// Calls use(T{}) with the type's T.
template <size_t index = 0, class Use>
void with_type(ElementType type, Use use) {
  if constexpr (index < std::tuple_size_v<ElementTypes>) {
    if (static_cast<size_t>(type) == index) return use(std::tuple_element_t<index, ElementTypes>{});
    with_type<index + 1>(type, use);
  }
}

// The matrix has this type, and this layout's order.
template <class T, class L = AnyMajor, class Void>
TensorView<T, L> view_of(const AnyMatrix<Void>& matrix) {
  if constexpr (std::is_same_v<L, AnyMajor>) {
    return {static_cast<T*>(matrix.data), matrix.layout, matrix.extent};
  } else {
    return {static_cast<T*>(matrix.data), L{matrix.layout.stride}, matrix.extent};
  }
}

}  // namespace tessera::tile::detail
