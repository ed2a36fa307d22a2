// The stream that kernels go on, and what their launches need to know of the device.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <utility>

#include "base/error.h"
#include "cuda/gemm_plan.h"

namespace tessera::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw Error(std::string("the GPU failed while ") + doing + ": " + cudaGetErrorString(status));
}

// The two sets of kernels. Hopper runs either.
enum class Path : uint8_t { sm90, sm80 };

template <Path path>
class PathQueue {
 public:
  PathQueue(cudaStream_t stream, const Chip& chip) : stream_(stream), chip_(chip) {}

  cudaStream_t stream() const { return stream_; }
  const Chip& chip() const { return chip_; }
  int num_sms() const { return chip_.num_sms(); }

  // The next kernel starts only when all earlier work is done. So it, and every kernel after it, may read what that
  // work wrote without first waiting for the kernel before.
  void fence() { fenced_ = true; }

  // Asked once for each launch: whether the kernel may start while the one before still runs.
  bool next_overlaps() { return !std::exchange(fenced_, false) && path == Path::sm90; }

 private:
  cudaStream_t stream_;
  Chip chip_;
  bool fenced_ = true;
};

// A source that serves both paths is compiled once for each. Its functions take a Queue, and so become overloads.
#ifdef TESSERA_SM80
constexpr Path compiled_path = Path::sm80;
#else
constexpr Path compiled_path = Path::sm90;
#endif

using Queue = PathQueue<compiled_path>;
using Sm80Queue = PathQueue<Path::sm80>;

}  // namespace tessera::cuda
