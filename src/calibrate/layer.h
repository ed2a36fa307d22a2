// One layer as calibration holds it: its weights in fp32, and what was seen of their inputs.
#pragma once

#include <cstdint>
#include <vector>

#include "calibrate/algebra.h"
#include "model/spec.h"

namespace tessera {

// Over all of the tokens that reached a weight, for each of its inputs.
struct InputStatistics {
  std::vector<float> largest;     // magnitude
  std::vector<float> magnitudes;  // their sum
  HostMatrix products;            // the sum of input^T * input, which GPTQ calls the Hessian; only if asked for
};

struct ObservedWeight {
  HostMatrix values;  // rows are in the model's order
  InputStatistics inputs;
};

struct ObservedLayer {
  int32_t index = 0;
  PerSite<std::vector<ObservedWeight>> weights;  // one, or one for each expert
  HostMatrix router;                             // with experts
  float largest_key = 0;                         // as cached
  std::vector<float> largest_values;             // for each element of the value heads
};

}  // namespace tessera
