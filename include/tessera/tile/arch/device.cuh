// The chips that this file is being compiled for, and the one that it runs on.
#pragma once

#include <cuda_runtime.h>

namespace tessera::tile::detail {

// Of this pass of the compiler, for device code only.
#ifdef __CUDA_ARCH__
constexpr int compiled_arch = __CUDA_ARCH__;
#else
constexpr int compiled_arch = 0;
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool compiled_for_wgmma = true;
#else
constexpr bool compiled_for_wgmma = false;
#endif

// Whether any pass is for a chip in this range. It is the same in all of them, the host's too.
template <int first, int last = 99999>
constexpr bool some_pass_is_for =
    [](auto... archs) { return ((archs >= first && archs <= last) || ...); }(__CUDA_ARCH_LIST__);

struct Device {
  int num_sms = 0;
  int shared_bytes = 0;  // that one block may have
};

inline cudaError_t query_device(Device& device) {
  int index = 0;
  cudaError_t status = cudaGetDevice(&index);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&device.num_sms, cudaDevAttrMultiProcessorCount, index);
  if (status != cudaSuccess) return status;
  return cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
}

// A pass that lacks a kernel's instructions leaves it empty, with a launch bound of one thread.
template <class Kernel>
bool has_body(Kernel kernel) {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.maxThreadsPerBlock > 1;
}

}  // namespace tessera::tile::detail
