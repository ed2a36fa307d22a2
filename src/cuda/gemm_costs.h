// The constants of the cost model by which the GEMM is planned. Their values are in gemm_costs_table.h.
#pragma once

#include "cuda/gemm_plan.h"

namespace tessera::cuda {

struct GemmCosts {
  double product_us = 0;             // a warpgroup's step of 128 rows on the tensor cores
  double shared_weight_us = 0;       // more, if the weights come from shared memory
  double fp8_groups_multiplies = 0;  // times a 16-bit step, on the tensor cores
  double w8a16_multiplies = 0;
  double w4a16_multiplies = 0;
  double w4a8_multiplies = 0;
  double fp8_groups_warpgroup_us = 0;  // for each warpgroup, to widen the weights or to scale the sums
  double w8a16_warpgroup_us = 0;
  double w4a16_warpgroup_us = 0;
  double w4a8_warpgroup_us = 0;
  double extra_warpgroups = 0;   // the part of that which nothing hides, as so many more warpgroups
  double load_us = 0;            // 16 KiB of a stage, beside the products
  double exposed_load_us = 0;    // and on top of them
  double step_us = 0;            // any step
  double cache_us_per_byte = 0;  // from L2, for the whole chip
  double idle_penalty = 0;       // the share of bandwidth that idle SMs lose
  double reread_penalty = 0;     // and that weights read by several tiles lose
  double finish_area_us = 0;     // to store 32,768 results
  double split_us = 0;           // in its place, to add the parts of a split
  double split_area_us = 0;      // for each 32,768 results
  double split_part_us = 0;      // and for each part

  // A sweep cannot see these two, so they are set by hand and a fit keeps them.
  double early_bytes = 0;       // of a decode's weights, which in a model arrive while a small kernel runs
  double multicast_factor = 0;  // for the power that it saves in a long run
};

// Only the order of these estimates matters.
double estimate_us(int32_t num_rows, const BlockedWeight& weight, GemmPlan plan, const Chip& chip,
                   const GemmCosts& costs);

}  // namespace tessera::cuda
