// The GEMM's compiled instances, and the choice among them for a shape.
#pragma once

#include <array>
#include <cstdint>

#include "tessera/tile/gemm/schedule.h"

namespace tessera::cuda {

inline constexpr auto gemm_instances = std::to_array<tile::detail::GemmConfig>({
    {.rows = 8, .columns = 128, .stages = 6},
    {.rows = 8, .columns = 64, .stages = 11},
    {.rows = 16, .columns = 128, .stages = 6},
    {.rows = 32, .columns = 128, .stages = 5},
    {.rows = 64, .columns = 128, .stages = 4},
    {.rows = 64, .columns = 128, .stages = 8},
    {.rows = 64, .columns = 64, .stages = 6},
    {.rows = 128, .columns = 128, .stages = 6},
    {.rows = 128, .columns = 128, .stages = 6, .multicast = 2},
    {.rows = 128, .columns = 64, .stages = 8, .multicast = 2},
    {.rows = 192, .columns = 128, .stages = 4, .multicast = 2},
    {.rows = 256, .columns = 128, .stages = 4},
    {.rows = 256, .columns = 128, .stages = 4, .multicast = 2},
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

GemmPlan plan_gemm(GemmShape shape, int num_sms);

}  // namespace tessera::cuda
