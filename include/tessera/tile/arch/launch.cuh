// Launches a kernel with Hopper's options.
#pragma once

#include <cuda_runtime.h>

namespace tessera::tile::detail {

struct Launch {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  dim3 cluster{1, 1, 1};
  cudaStream_t stream = nullptr;
  bool overlap = false;  // may start while the kernel before still runs; see wait_for_previous_kernel()
};

// Calls `use` with the runtime's form of a launch.
template <class Kernel, class Use>
cudaError_t with_launch_config(Kernel kernel, const Launch& how, Use use) {
  if (how.shared_bytes > 0) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, how.shared_bytes);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  // Kernels share an SM only if they divide its memory between L1 and shared memory in the same way.
  attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  // Earlier chips have neither of these.
  if (how.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster.x * how.cluster.y * how.cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {how.cluster.x, how.cluster.y, how.cluster.z};
  }
  return use(cudaLaunchConfig_t{how.grid, dim3(how.threads), static_cast<size_t>(how.shared_bytes), how.stream,
                                attributes, count});
}

template <class Kernel, class... Arguments>
cudaError_t launch(Kernel kernel, const Launch& how, const Arguments&... arguments) {
  return with_launch_config(
      kernel, how, [&](const cudaLaunchConfig_t& config) { return cudaLaunchKernelEx(&config, kernel, arguments...); });
}

template <class Kernel>
cudaError_t max_active_clusters(Kernel kernel, const Launch& how, int& count) {
  return with_launch_config(kernel, how, [&](const cudaLaunchConfig_t& config) {
    return cudaOccupancyMaxActiveClusters(&count, kernel, &config);
  });
}

}  // namespace tessera::tile::detail
