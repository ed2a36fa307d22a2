// The tiles for which the GEMM is compiled.
#pragma once

#include <array>

#include "tessera/tile/gemm/schedule.h"
#include "tessera/tile/gemm/weight_blocks.h"

namespace tessera::cuda {

using tile::detail::BlockedWeight;
using tile::detail::BlockFormat;
using tile::detail::WeightKind;

inline constexpr auto gemm_instances = std::to_array<tile::detail::GemmConfig>({
    {.rows = 16, .columns = 64},
    {.rows = 16, .columns = 128},
    {.rows = 32, .columns = 64},
    {.rows = 32, .columns = 128},
    {.rows = 64, .columns = 64},
    {.rows = 64, .columns = 128},
    {.rows = 128, .columns = 64},
    {.rows = 128, .columns = 128},
    {.rows = 192, .columns = 128},
    {.rows = 256, .columns = 128},
    {.rows = 256, .columns = 128, .multicast = 2},
    {.rows = 16, .columns = 192},
    {.rows = 16, .columns = 256},
});

// A kind that widens or rescales its weights needs two warpgroups, so that one can work while the other multiplies,
// and the registers or shared memory that the tallest tiles would take.
constexpr bool is_compiled(WeightKind kind, tile::detail::GemmConfig config) {
  if (config.columns > 128 && BlockFormat{kind}.code_bits() != 4) return false;
  if (!BlockFormat{kind}.has_group_scales()) return true;
  return config.columns >= 128 && config.rows <= (kind == WeightKind::w4a16 ? 192 : 128);
}

}  // namespace tessera::cuda
