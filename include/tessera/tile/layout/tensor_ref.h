// A pointer and a layout: a matrix that someone else owns.
#pragma once

#include "tessera/tile/layout/layouts.h"

namespace tessera::tile {

template <class T, Layout L>
struct TensorRef {
  T* data = nullptr;
  L layout{};

  TESSERA_HOST_DEVICE constexpr T& operator()(int32_t row, int32_t column) const {
    return data[layout(Coord{row, column})];
  }
};

}  // namespace tessera::tile
