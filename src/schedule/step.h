// All that passes between the scheduler and the runner: pointer-free data, which could be sent to another rank.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/batch.h"

namespace tessera {

struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// One step, without padding. Steps run in the order in which they were planned.
struct StepPlan {
  std::vector<PageCopy> copies;  // made before the forward pass
  std::vector<Slice> slices;
  std::vector<SampleRow> samples;
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;

  bool empty() const { return slices.empty(); }
};

struct StepResult {
  std::vector<int32_t> tokens;  // one for each of the plan's samples; may be `non_finite_token`
};

}  // namespace tessera
