// The GEMMs of integer weights and 16-bit inputs.
#include "cuda/linear.cuh"

namespace tessera::cuda {

cudaError_t run_widening_gemm(const GemmCall& call, DType dtype) {
  cudaError_t status{};
  with_half(dtype, [&]<class T> {
    status = call.problem.blocks.format.kind == WeightKind::w4a16
                 ? run_gemm<WideningProduct<WeightKind::w4a16, T>>(call)
                 : run_gemm<WideningProduct<WeightKind::w8a16, T>>(call);
  });
  return status;
}

}  // namespace tessera::cuda
