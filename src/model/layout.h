// Where each tensor of a checkpoint goes. Sizing, checking, counting and loading all read this one description.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/spec.h"
#include "model/weights.h"

namespace tessera {

// A checkpoint's matrix, which fills some rows of a weight.
struct MatrixSlot {
  std::string name;
  Weight weight;
  int32_t first_row = 0;
  int32_t num_rows = 0;
  bool transposed = false;
};

// A checkpoint's gain or bias.
struct VectorSlot {
  std::string name;
  float* data = nullptr;
  int32_t size = 0;
  float neutral = 0;  // the value with which it changes nothing
};

struct Layout {
  Weights weights;  // without `memory`
  std::vector<MatrixSlot> matrices;
  std::vector<VectorSlot> vectors;
  float* rope_frequencies = nullptr;
  int64_t bytes = 0;
};

// Carves the weights from `base`, or only measures if that is null. Without a back end, only names and shapes are
// valid. Names carry the family's prefix.
Layout lay_out(const ModelSpec& spec, const Backend* backend = nullptr, DType dtype = DType::fp32,
               void* base = nullptr);

}  // namespace tessera
