// SmoothQuant and AWQ. Both divide each input of a weight by a factor, where that input is made, and multiply the
// weight's column by it. The layer then computes what it did before, but rounds better.
#pragma once

#include <cstdint>

#include "calibrate/layer.h"
#include "model/weights.h"

namespace tessera {

enum class Smoothing : uint8_t { smoothquant, awq };

// Changes the layer's weights and statistics, and its gains and biases in `layout`, which is in host memory. AWQ needs
// the inputs' products. Gains stay values that `dtype` holds.
void smooth_layer(Algebra& algebra, Smoothing method, const Quantization& how, const ModelSpec& spec, DType dtype,
                  Layout& layout, ObservedLayer& layer);

}  // namespace tessera
