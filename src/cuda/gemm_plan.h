// The GEMM's compiled instances, and the choice among them for a shape.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/packed_weight.h"

namespace tessera::cuda {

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
  return config.columns >= 128 && config.rows <= (kind == WeightKind::w8a16 || kind == WeightKind::w4a8 ? 128 : 192);
}

struct GemmPlan {
  int instance = 0;
  int num_splits = 1;
};

struct Chip {
  double bytes_per_us = 0;                                            // the memory's rated bandwidth
  std::array<int, tile::detail::max_gemm_splits + 1> max_clusters{};  // that run at once, by their number of blocks

  int num_sms() const { return max_clusters[1]; }
};

GemmPlan plan_gemm(int32_t num_rows, const BlockedWeight& weight, const Chip& chip);

}  // namespace tessera::cuda
