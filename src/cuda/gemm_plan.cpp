#include "cuda/gemm_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cuda/gemm_costs_table.h"

namespace tessera::cuda {
namespace {

using tile::detail::GemmConfig;

// What a step of each kind costs, beside one of 16-bit weights.
struct StepCost {
  double multiplies = 1;    // times as long on the tensor cores
  double warpgroup_us = 0;  // to widen the weights or to scale the sums
};

constexpr StepCost step_cost(WeightKind kind, const GemmCosts& costs) {
  switch (kind) {
    case WeightKind::fp8_groups:
      return {costs.fp8_groups_multiplies, costs.fp8_groups_warpgroup_us};
    case WeightKind::w8a16:
      return {costs.w8a16_multiplies, costs.w8a16_warpgroup_us};
    case WeightKind::w4a16:
      return {costs.w4a16_multiplies, costs.w4a16_warpgroup_us};
    case WeightKind::w4a8:
      return {costs.w4a8_multiplies, costs.w4a8_warpgroup_us};
    default:
      return {};
  }
}

}  // namespace

double estimate_us(int32_t num_rows, const BlockedWeight& weight, GemmPlan plan, const Chip& chip,
                   const GemmCosts& costs) {
  const GemmConfig config = gemm_instances[plan.instance];
  const int num_splits = plan.num_splits;
  // Rows fall unevenly among experts, and on average each leaves over half a tile empty.
  const int num_used = std::min(weight.num_experts, num_rows);
  const int tiles_down =
      num_used == 1 ? ceil_div(num_rows, config.rows) : std::max(num_used, num_rows / config.rows + num_used * 5 / 8);
  const int num_tiles = tiles_down * ceil_div(weight.num_bands * 64, config.columns);
  const int num_rounds = ceil_div(num_tiles, chip.max_clusters[num_splits]);
  const int num_steps = ceil_div(weight.num_steps, num_splits);
  const int rows = std::min(num_rows, config.rows), num_consumers = config.columns / 64;
  const BlockFormat format = weight.format;
  const StepCost cost = step_cost(format.kind, costs);

  const int stage_bytes = rows * format.depth() * format.input_bytes() + num_consumers * format.bytes();
  const double product_us = costs.product_us * config.rows / 128 + (format.is_widened() ? 0 : costs.shared_weight_us);
  const double multiply_us =
      cost.multiplies * num_consumers * product_us + cost.warpgroup_us * (num_consumers + costs.extra_warpgroups);
  const double step_us = std::max(multiply_us, costs.load_us * stage_bytes / 16384) + costs.step_us +
                         costs.exposed_load_us * stage_bytes / 16384;
  const double compute_us = num_rounds * num_steps * step_us;
  const double cache_us = costs.cache_us_per_byte * num_tiles * num_splits * num_steps * stage_bytes;

  const double idle_share = 1 - static_cast<double>(num_tiles) * num_splits / num_rounds / chip.num_sms();
  const double early_bytes = weight.num_experts == 1 && num_rows <= 64 ? costs.early_bytes : 0;
  const double weight_bytes =
      std::max(static_cast<double>(weight.bytes()) * num_used / weight.num_experts - early_bytes, 0.0);
  const double memory_us = weight_bytes / chip.bytes_per_us *
                           (1 + costs.idle_penalty * idle_share + (tiles_down > num_used ? costs.reread_penalty : 0));

  // The three limits overlap, but not perfectly.
  const auto cube = [](double us) { return us * us * us; };
  const double area = config.rows * config.columns / 32768.0;
  const double finish_us = num_splits > 1
                               ? costs.split_us + costs.split_area_us * area + costs.split_part_us * num_splits
                               : costs.finish_area_us * area;
  return std::cbrt(cube(compute_us) + cube(cache_us) + cube(memory_us)) + num_rounds * finish_us;
}

GemmPlan plan_gemm(int32_t num_rows, const BlockedWeight& weight, const Chip& chip, bool may_split) {
  // Multicast shortens no single product. It saves power, which is what limits a long run of large ones.
  const bool may_multicast = num_rows > 1024 && weight.num_experts == 1;
  const int max_splits =
      weight.num_experts > 1 || !may_split ? 1 : std::clamp(weight.num_steps / 2, 1, tile::detail::max_gemm_splits);
  GemmPlan best;
  double best_us = std::numeric_limits<double>::infinity();
  for (int instance = 0; instance < static_cast<int>(gemm_instances.size()); ++instance) {
    const GemmConfig config = gemm_instances[instance];
    if (!is_compiled(weight.format.kind, config) || (config.multicast > 1 && !may_multicast)) continue;
    for (int splits = 1; splits <= (config.multicast > 1 ? 1 : max_splits) && chip.max_clusters[splits] > 0; ++splits) {
      const double us = estimate_us(num_rows, weight, {instance, splits}, chip, gemm_costs) *
                        (config.multicast > 1 ? gemm_costs.multicast_factor : 1);
      if (us < best_us) best_us = us, best = {instance, splits};
    }
  }
  return best;
}

}  // namespace tessera::cuda
