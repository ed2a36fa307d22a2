// The bf16 GEMMs, and what does not depend on the element type.
#include "cuda/linear.cuh"

namespace tessera::cuda {

template void linear_as<bf16>(Queue&, const Linear&, const GemmPlan&);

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
  for (int size = 2; size <= max_gemm_splits; ++size) {
    check(HopperGemm<gemm_instances[0], bf16, Epilogue>::count_clusters(size, chip.max_clusters[size]), "starting");
  }
  return chip;
}

void linear(Queue& queue, const Linear& op, const GemmPlan& plan) {
  with_half(op.weight.dtype, [&]<class T> { linear_as<T>(queue, op, plan); });
}

}  // namespace tessera::cuda
