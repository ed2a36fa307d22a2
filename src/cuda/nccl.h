// The few calls of NCCL that ranks need. The library is loaded when they start, so nothing else depends on it.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "ops/collectives.h"

namespace tessera::cuda {

// One group of ranks. Each call moves whole rows, with their strides.
class Communicator {
 public:
  // Throws an Error if NCCL cannot be loaded.
  static void check_library();

  // Every one of the peers calls it at once, on its own current device.
  explicit Communicator(const Peers& peers);
  ~Communicator();

  void all_reduce(const Matrix& matrix, cudaStream_t stream);
  void all_gather(const Matrix& part, void* all, cudaStream_t stream);
  void send(const Matrix& matrix, int32_t to, cudaStream_t stream);
  void receive(const Matrix& matrix, int32_t from, cudaStream_t stream);

  // Throws an Error if a connection has broken.
  void check();
  // Any thread may call it. Kernels stop waiting at once, but it may not return while a graph holds any.
  void abort();

 private:
  struct Library;

  template <class Call>
  void use(Call call);

  std::unique_ptr<Library> library_;
  std::timed_mutex mutex_;
  std::atomic<void*> handle_ = nullptr;
};

}  // namespace tessera::cuda
