// The fp16 GEMMs.
#include "cuda/linear.cuh"

namespace tessera::cuda {

template void linear_as<fp16>(Queue&, const Linear&, const GemmPlan&);

}  // namespace tessera::cuda
