#include "cuda/gemm_plan.h"

#include <algorithm>

namespace tessera::cuda {

GemmPlan plan_gemm(GemmShape shape, int num_sms) {
  const int m = shape.num_rows;
  int instance = m <= 8 ? 0 : m <= 16 ? 2 : m <= 32 ? 3 : m <= 64 ? 4 : m <= 128 ? 7 : 12;
  if (m > 128 && ceil_div(m, 128) * ceil_div(shape.num_columns, 128) <= num_sms) instance = 7;
  const auto config = gemm_instances[instance];
  const int tiles = ceil_div(m, config.rows) * ceil_div(shape.num_columns, config.columns);
  return {instance, std::max(1, std::min({num_sms / tiles, 4, ceil_div(shape.depth, 64) / 2}))};
}

}  // namespace tessera::cuda
