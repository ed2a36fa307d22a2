// The bf16 GEMMs, and the choice of element type.
#include "cuda/linear.cuh"

namespace tessera::cuda {

template void linear_as<bf16>(Queue&, const Linear&, const GemmPlan&);

void linear(Queue& queue, const Linear& op, const GemmPlan& plan) {
  with_half(op.weight.dtype, [&]<class T> { linear_as<T>(queue, op, plan); });
}

}  // namespace tessera::cuda
