// Passes over activations on their way into a quantized weight.
#pragma once

#include "cuda/queue.h"
#include "ops/operations.h"

namespace tessera::cuda {

// Makes the 8-bit copy of `rows`, if one is wanted. It follows kernels in which no block sees a whole row, and so none
// can know the row's scale.
void quantize_rows(Queue& queue, const Matrix& rows, const QuantizedRows& quantized);

// to[row][i] = from[row][order[i]].
void reorder_columns(Queue& queue, const Matrix& from, const int32_t* order, const Matrix& to);

}  // namespace tessera::cuda
