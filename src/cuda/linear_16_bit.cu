// The GEMMs of bf16 and fp16 weights.
#include "cuda/linear.cuh"

namespace tessera::cuda {

template <Half T>
using PlainProduct = DirectProduct<WeightKind::plain, T>;

cudaError_t run_16_bit_gemm(const GemmCall& call, DType dtype) {
  return dtype == DType::bf16 ? run_gemm<PlainProduct<bf16>>(call) : run_gemm<PlainProduct<fp16>>(call);
}

Chip describe_chip(int device_index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device_index), "starting");
    return value;
  };
  Chip chip;
  const double transfers_per_us = 2e-3 * attribute(cudaDevAttrMemoryClockRate);
  chip.bytes_per_us = transfers_per_us * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  chip.max_clusters[1] = attribute(cudaDevAttrMultiProcessorCount);
  // Every instance fills an SM, so any one of them speaks for all.
  using AnyGemm = HopperGemm<gemm_instances[0], PlainProduct<bf16>, Epilogue>;
  for (int size = 2; size <= max_gemm_splits; ++size)
    check(AnyGemm::count_clusters(size, chip.max_clusters[size]), "starting");
  return chip;
}

}  // namespace tessera::cuda
