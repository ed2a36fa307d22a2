// The GEMMs of 8-bit inputs.
#include "cuda/linear.cuh"

namespace tessera::cuda {

cudaError_t run_8_bit_gemm(const GemmCall& call) {
  switch (call.problem.blocks.format.kind) {
    case WeightKind::fp8:
      return run_gemm<DirectProduct<WeightKind::fp8, fp8>>(call);
    case WeightKind::int8:
      return run_gemm<DirectProduct<WeightKind::int8, int8_t>>(call);
    case WeightKind::fp8_groups:
      return run_gemm<GroupedProduct<WeightKind::fp8_groups>>(call);
    default:
      return run_gemm<GroupedProduct<WeightKind::w4a8>>(call);
  }
}

}  // namespace tessera::cuda
