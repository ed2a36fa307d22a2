// The choice among the GEMM's instances for a shape.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/gemm_instances.h"

namespace tessera::cuda {

struct GemmPlan {
  int instance = 0;
  int num_splits = 1;
};

struct Chip {
  double bytes_per_us = 0;                                            // the memory's rated bandwidth
  double cycles_per_us = 0;                                           // of an SM, at its fastest
  std::array<int, tile::detail::max_gemm_splits + 1> max_clusters{};  // that run at once, by their number of blocks

  int num_sms() const { return max_clusters[1]; }
};

// Every instance adds an element's products in the same order, so without splits a row gives the same bits in any
// batch.
GemmPlan plan_gemm(int32_t num_rows, const BlockedWeight& weight, const Chip& chip, bool may_split = true);

}  // namespace tessera::cuda
