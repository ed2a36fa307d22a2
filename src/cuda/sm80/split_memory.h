// The memory through which the blocks of the sm_80 GEMM add up a tile whose depth they have split.
#pragma once

#include <cstdint>

#include "base/workspace.h"

namespace tessera::cuda {

struct SplitMemory {
  static constexpr int tiles_per_sm = 2;
  static constexpr int sums_per_sm = 128 * 128;

  float* sums = nullptr;             // without it, no tile is split
  uint32_t* num_finished = nullptr;  // of each tile's splits; zero between launches

  static constexpr int64_t num_counts(int num_sms) { return int64_t{num_sms} * tiles_per_sm; }

  static SplitMemory carve(Workspace& memory, int num_sms) {
    return {memory.take<float>(int64_t{num_sms} * sums_per_sm), memory.take<uint32_t>(num_counts(num_sms))};
  }
};

}  // namespace tessera::cuda
