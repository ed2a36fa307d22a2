// The GEMMs of bf16 and fp16 weights.
#include "cuda/linear.cuh"

namespace tessera::cuda {

template <Half T>
using PlainProduct = DirectProduct<WeightKind::plain, T>;

cudaError_t run_16_bit_gemm(const GemmCall& call, bool is_bf16) {
  return is_bf16 ? run_gemm<PlainProduct<bf16>>(call) : run_gemm<PlainProduct<fp16>>(call);
}

cudaError_t count_gemm_clusters(int size, int& count) {
  return HopperGemm<gemm_instances[0], PlainProduct<bf16>, Epilogue>::count_clusters(size, count);
}

}  // namespace tessera::cuda
