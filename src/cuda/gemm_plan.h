// The GEMM's compiled instances, and the choice among them for a shape.
#pragma once

#include <array>
#include <cstdint>

#include "tessera/tile/gemm/schedule.h"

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
});

struct GemmPlan {
  int instance = 0;
  int num_splits = 1;
};

struct GemmShape {
  int32_t num_rows = 0;
  int32_t num_columns = 0;  // of the packed weight
  int32_t depth = 0;
};

struct Chip {
  double bytes_per_us = 0;                                            // the memory's rated bandwidth
  std::array<int, tile::detail::max_gemm_splits + 1> max_clusters{};  // that run at once, by their number of blocks

  int num_sms() const { return max_clusters[1]; }
};

GemmPlan plan_gemm(GemmShape shape, const Chip& chip);

}  // namespace tessera::cuda
