// The parts from which tile's kernels are built, for kernels of your own. Each is described where it is defined.
#pragma once

#include "tessera/tile/arch/async_copy.cuh"
#include "tessera/tile/arch/mma_sync.cuh"
#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/warp_mma.cuh"
#include "tessera/tile/mma.cuh"
#include "tessera/tile/ring.cuh"

namespace tessera::tile {

// Tiles, and which thread holds which sum.
using detail::Accumulator;
using detail::accumulator_coord;
using detail::SharedTile;

// sm_80 and later: cp.async, ldmatrix and mma.sync.
using detail::commit_copies;
using detail::copy_async;
using detail::load_matrices;
using detail::load_matrices_transposed;
using detail::mma_sync;
using detail::MmaType;
using detail::wait_for_copies;

// sm_90a: TMA, the ring of stages that it fills, and wgmma.
using detail::Cursor;
using detail::encode_tensor_map;
using detail::finish_product;
using detail::matrix_shape;
using detail::publish_barriers;
using detail::Ring;
using detail::start_product_transposed;
using detail::tma_load;

}  // namespace tessera::tile
