// The GEMMs of integer weights and 16-bit inputs.
#include "cuda/linear.cuh"

namespace tessera::cuda {

template <WeightKind kind>
cudaError_t run_widening(const GemmCall& call, bool is_bf16) {
  return is_bf16 ? run_gemm<WideningProduct<kind, bf16>>(call) : run_gemm<WideningProduct<kind, fp16>>(call);
}

cudaError_t run_widening_gemm(const GemmCall& call, bool is_bf16) {
  return call.problem.blocks.format.kind == WeightKind::w4a16 ? run_widening<WeightKind::w4a16>(call, is_bf16)
                                                              : run_widening<WeightKind::w8a16>(call, is_bf16);
}

}  // namespace tessera::cuda
