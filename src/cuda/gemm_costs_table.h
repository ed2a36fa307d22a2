// The GEMM's tuning table, as `tile-profile fit` writes it.
#pragma once

#include "cuda/gemm_costs.h"

namespace tessera::cuda {

inline constexpr GemmCosts gemm_costs{
    .product_us = 0.147,
    .shared_weight_us = 0.022,
    .fp8_groups_multiplies = 1.082,
    .w8a16_multiplies = 1.132,
    .w4a16_multiplies = 1.678,
    .w4a8_multiplies = 0.929,
    .fp8_groups_warpgroup_us = 0.017,
    .w8a16_warpgroup_us = 0.104,
    .w4a16_warpgroup_us = 0.083,
    .w4a8_warpgroup_us = 0.09,
    .extra_warpgroups = 1.102,
    .load_us = 0.102,
    .exposed_load_us = 0.007,
    .step_us = 0.022,
    .cache_us_per_byte = 8.27e-08,
    .idle_penalty = 0.09,
    .reread_penalty = 0.332,
    .finish_area_us = 0.381,
    .split_us = 0.16,
    .split_area_us = 5.697,
    .split_part_us = 0.195,
    .early_bytes = 8e+06,
    .multicast_factor = 0.976,
};

}  // namespace tessera::cuda
