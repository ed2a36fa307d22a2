#include "cuda/gemm_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tessera::cuda {
namespace {

using tile::detail::GemmConfig;

// What a step of each kind costs, beside one of 16-bit weights.
struct StepCost {
  double multiplies = 1;    // times as long on the tensor cores
  double warpgroup_us = 0;  // to widen the weights or to scale the sums
};

constexpr StepCost step_cost(WeightKind kind) {
  switch (kind) {
    case WeightKind::fp8_groups:
      return {1.082, 0.017};
    case WeightKind::w8a16:
      return {1.132, 0.104};
    case WeightKind::w4a16:
      return {1.678, 0.083};
    case WeightKind::w4a8:
      return {0.929, 0.09};
    default:
      return {};
  }
}

// Only the order of these estimates matters. The constants were fitted to `kernel_bench sweep`.
double estimate_us(int32_t num_rows, const BlockedWeight& weight, GemmConfig config, int num_splits, const Chip& chip) {
  // Rows fall unevenly among experts, and on average each leaves over half a tile empty.
  const int num_used = std::min(weight.num_experts, num_rows);
  const int tiles_down =
      num_used == 1 ? ceil_div(num_rows, config.rows) : std::max(num_used, num_rows / config.rows + num_used * 5 / 8);
  const int num_tiles = tiles_down * ceil_div(weight.num_bands * 64, config.columns);
  const int num_rounds = ceil_div(num_tiles, chip.max_clusters[num_splits]);
  const int num_steps = ceil_div(weight.num_steps, num_splits);
  const int rows = std::min(num_rows, config.rows), num_consumers = config.columns / 64;
  const BlockFormat format = weight.format;
  const StepCost cost = step_cost(format.kind);

  const int stage_bytes = rows * format.depth() * format.input_bytes() + num_consumers * format.bytes();
  const double product_us = 0.147 * config.rows / 128 + (format.is_widened() ? 0 : 0.022);
  const double multiply_us = cost.multiplies * num_consumers * product_us + cost.warpgroup_us * (num_consumers + 1.102);
  const double step_us = std::max(multiply_us, 0.102 * stage_bytes / 16384) + 0.022 + 0.007 * stage_bytes / 16384;
  const double compute_us = num_rounds * num_steps * step_us;
  const double cache_us = 0.827e-7 * num_tiles * num_splits * num_steps * stage_bytes;

  const double idle_share = 1 - static_cast<double>(num_tiles) * num_splits / num_rounds / chip.num_sms();
  // In a model, though not in that sweep, a decode's first weights arrive while a small kernel runs.
  const double early_bytes = weight.num_experts == 1 && num_rows <= 64 ? 8e6 : 0;
  const double weight_bytes =
      std::max(static_cast<double>(weight.bytes()) * num_used / weight.num_experts - early_bytes, 0.0);
  const double memory_us =
      weight_bytes / chip.bytes_per_us * (1 + 0.09 * idle_share + (tiles_down > num_used ? 0.332 : 0));

  // The three limits overlap, but not perfectly.
  const auto cube = [](double us) { return us * us * us; };
  const double area = config.rows * config.columns / 32768.0;
  const double finish_us = num_splits > 1 ? 0.16 + 5.697 * area + 0.195 * num_splits : 0.381 * area;
  return std::cbrt(cube(compute_us) + cube(cache_us) + cube(memory_us)) + num_rounds * finish_us;
}

}  // namespace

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
      const double us = estimate_us(num_rows, weight, config, splits, chip) * (config.multicast > 1 ? 0.976 : 1);
      if (us < best_us) best_us = us, best = {instance, splits};
    }
  }
  return best;
}

}  // namespace tessera::cuda
