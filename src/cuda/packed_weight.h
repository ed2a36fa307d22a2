// Where each element of a Weight lies in GPU memory.
#pragma once

#include "ops/operations.h"
#include "tessera/tile/gemm/schedule.h"

namespace tessera::cuda {

TESSERA_HOST_DEVICE constexpr int32_t num_packed_rows(const Weight& weight) {
  return weight.gated ? 2 * round_up(weight.num_outputs / 2, 8) : weight.num_outputs;
}

TESSERA_HOST_DEVICE constexpr int64_t packed_offset(const Weight& weight, int32_t row, int32_t column) {
  const int32_t half = weight.num_outputs / 2;
  if (weight.gated) row = tile::detail::gated_column(row % half, row >= half);
  return tile::detail::PackedWeightLayout{weight.num_inputs}({row, column});
}

constexpr int64_t packed_bytes(const Weight& weight) {
  return tile::detail::PackedWeightLayout{weight.num_inputs}.capacity(num_packed_rows(weight)) * size_of(weight.dtype);
}

}  // namespace tessera::cuda
