// Copies between a matrix and a tile that may hang over its edges. Threads share the work and do not synchronise.
#pragma once

#include "tessera/tile/layout/alignment.h"
#include "tessera/tile/types/convert.h"

namespace tessera::tile {

// The caller's place among the threads that make one copy. The default does it all alone.
struct ThreadShare {
  int index = 0;
  int count = 1;
};

namespace detail {

TESSERA_HOST_DEVICE inline void copy_16_bytes(void* to, const void* from) {
#ifdef __CUDA_ARCH__
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#else
  __builtin_memcpy(to, from, 16);
#endif
}

// Neighbouring threads take neighbours in the matrix's memory. Where both sides allow, they take 16 bytes each:
// `move_piece` gets the pieces that lie wholly inside the matrix, and `move_one` the elements of the others.
template <int rows, int columns, class Tile, class TileLayout, class T, class L, class MovePiece, class MoveOne>
TESSERA_HOST_DEVICE void walk_tile(TensorRef<Tile, TileLayout> tile, TensorView<T, L> matrix, Coord origin,
                                   ThreadShare share, MovePiece move_piece, MoveOne move_one) {
  const int axis = matrix.layout(Coord{1, 0}) < matrix.layout(Coord{0, 1}) ? 0 : 1;
  const auto nth = [axis](int index) {
    return axis == 1 ? Coord{index / columns, index % columns} : Coord{index % rows, index / rows};
  };
  if constexpr (std::is_same_v<const Tile, const T> && !is_planar<T> && 128 % element_bits<T> == 0) {
    constexpr int width = 128 / element_bits<T>;
    const Coord step = axis == 1 ? Coord{0, 1} : Coord{1, 0};
    if ((axis == 1 ? columns | origin.column : rows | origin.row) % width == 0 && is_aligned(tile, 16, axis) &&
        is_aligned(matrix.ref(), 16, axis)) {
      for (int index = share.index * width; index < rows * columns; index += share.count * width) {
        const Coord at = nth(index), first = origin + at;
        if (matrix.contains(first) &&
            matrix.contains(first + Coord{step.row * (width - 1), step.column * (width - 1)})) {
          move_piece(advance(tile.data, tile.layout(at)), advance(matrix.data, matrix.layout(first)));
        } else {
          for (int i = 0; i < width; ++i) move_one(at + Coord{step.row * i, step.column * i});
        }
      }
      return;
    }
  }
  for (int index = share.index; index < rows * columns; index += share.count) move_one(nth(index));
}

}  // namespace detail

// tile(at) = matrix(origin + at), or zero outside the matrix. `origin` may be negative.
template <int rows, int columns, class Tile, class TileLayout, class T, class L>
TESSERA_HOST_DEVICE void load_tile(TensorRef<Tile, TileLayout> tile, TensorView<T, L> matrix, Coord origin,
                                   ThreadShare share = {}) {
  detail::walk_tile<rows, columns>(
      tile, matrix, origin, share, [](void* near, const void* far) { detail::copy_16_bytes(near, far); },
      [&](Coord at) {
        tile[at] = matrix.contains(origin + at) ? convert<ValueOf<Tile>>(matrix.load(origin + at)) : ValueOf<Tile>{};
      });
}

// matrix(origin + at) = tile(at), inside the matrix only.
template <int rows, int columns, class T, class L, class Tile, class TileLayout>
TESSERA_HOST_DEVICE void store_tile(TensorView<T, L> matrix, Coord origin, TensorRef<Tile, TileLayout> tile,
                                    ThreadShare share = {}) {
  detail::walk_tile<rows, columns>(
      tile, matrix, origin, share, [](const void* near, void* far) { detail::copy_16_bytes(far, near); },
      [&](Coord at) {
        if (matrix.contains(origin + at)) matrix[origin + at] = convert<ValueOf<T>>(tile.load(at));
      });
}

}  // namespace tessera::tile
