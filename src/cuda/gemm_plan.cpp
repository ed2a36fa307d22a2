#include "cuda/gemm_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tessera::cuda {
namespace {

using tile::detail::GemmConfig;

// Only the order of these estimates matters. The constants were fitted to `kernel_bench sweep`.
double estimate_us(GemmShape shape, GemmConfig config, int num_splits, const Chip& chip) {
  const int num_tiles = ceil_div(shape.num_rows, config.rows) * ceil_div(shape.num_columns, config.columns);
  const int num_rounds = ceil_div(num_tiles, chip.max_clusters[num_splits]);
  const int num_steps = ceil_div(ceil_div(shape.depth, tile::detail::gemm_depth), num_splits);
  const double area = config.rows * config.columns / (256.0 * 128);

  const double multiply_us = 0.544 * area + 0.188 * (config.rows + config.columns) / 384;
  const double load_us = 0.161 * (std::min(shape.num_rows, config.rows) + config.columns) / 128;
  const double stall_us = config.rows < 128 ? 0.047 * (1 + config.rows / 64.0) : 0;  // no product is kept queued
  const double compute_us = num_rounds * num_steps * (std::max(multiply_us, load_us) + stall_us);

  const double idle_share = 1 - static_cast<double>(num_tiles) * num_splits / num_rounds / chip.num_sms();
  const double memory_us = 2.0 * shape.num_columns * shape.depth / chip.bytes_per_us * (1 + 0.178 * idle_share);

  const double finish_us = num_splits > 1 ? 1.107 + 4.427 * area + 0.164 * num_splits : 1.035 * area;
  return std::hypot(compute_us, memory_us) + num_rounds * finish_us;
}

}  // namespace

GemmPlan plan_gemm(GemmShape shape, const Chip& chip) {
  // Multicast shortens no single product. It saves power, which is what limits a long run of large ones.
  const bool power_bound = shape.num_rows > 1024;
  const int max_splits = std::clamp(shape.depth / (2 * tile::detail::gemm_depth), 1, tile::detail::max_gemm_splits);
  GemmPlan best;
  double best_us = std::numeric_limits<double>::infinity();
  for (int instance = 0; instance < static_cast<int>(gemm_instances.size()); ++instance) {
    const GemmConfig config = gemm_instances[instance];
    if (config.multicast > 1 && !power_bound) continue;
    for (int splits = 1; splits <= (config.multicast > 1 ? 1 : max_splits) && chip.max_clusters[splits] > 0; ++splits) {
      const double us = estimate_us(shape, config, splits, chip) * (config.multicast > 1 ? 0.976 : 1);
      if (us < best_us) best_us = us, best = {instance, splits};
    }
  }
  return best;
}

}  // namespace tessera::cuda
