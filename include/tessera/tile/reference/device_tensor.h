// A tensor that owns its memory on the current GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <utility>

#include "tessera/tile/reference/host_tensor.h"

namespace tessera::tile {
namespace detail {

inline void require_success(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later launch is not blamed
  throw Error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

}  // namespace detail

// Making one and to_host() wait for all work on the device, so no stream needs to be named.
template <class T, Layout L = RowMajor>
class DeviceTensor {
 public:
  explicit DeviceTensor(CoordOf<L> extent) : DeviceTensor(extent, L::packed(extent)) {}

  // Starts as zeros.
  DeviceTensor(CoordOf<L> extent, L layout) : DeviceTensor(detail::Placement<T, L>::checked(extent, layout), nullptr) {
    detail::require_success(cudaMemset(memory_, 0, place_.num_bytes()), "clearing a tensor");
    wait();
  }

  explicit DeviceTensor(const HostTensor<T, L>& host) : DeviceTensor(host.place_, nullptr) {
    detail::require_success(cudaMemcpy(memory_, host.lines_.data(), place_.num_bytes(), cudaMemcpyHostToDevice),
                            "uploading a tensor");
    wait();
  }

  DeviceTensor(DeviceTensor&& other) noexcept
      : place_(std::exchange(other.place_, {})), memory_(std::exchange(other.memory_, nullptr)) {}

  DeviceTensor& operator=(DeviceTensor&& other) noexcept {
    std::swap(place_, other.place_);
    std::swap(memory_, other.memory_);
    return *this;
  }

  ~DeviceTensor() { cudaFree(memory_); }

  TensorView<T, L> view() { return place_.template view<T, void>(memory_); }
  TensorView<const T, L> view() const { return place_.template view<const T, const void>(memory_); }

  HostTensor<T, L> to_host() const {
    HostTensor<T, L> host(place_.extent, place_.layout);
    wait();
    detail::require_success(cudaMemcpy(host.lines_.data(), memory_, place_.num_bytes(), cudaMemcpyDeviceToHost),
                            "downloading a tensor");
    return host;
  }

 private:
  // The second parameter keeps DeviceTensor({rows, columns}) from being ambiguous.
  DeviceTensor(const detail::Placement<T, L>& place, std::nullptr_t) : place_(place) {
    detail::require_success(cudaMalloc(&memory_, place_.num_bytes()), "allocating a tensor");
  }

  static void wait() { detail::require_success(cudaDeviceSynchronize(), "running earlier work"); }

  detail::Placement<T, L> place_;
  void* memory_ = nullptr;
};

}  // namespace tessera::tile
