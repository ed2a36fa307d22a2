// What the programs that time single GPU kernels share: random operands, and a clock.
#pragma once

#include <algorithm>
#include <cstdio>
#include <sstream>
#include <vector>

#include "cuda/cuda_backend.h"
#include "cuda/kernels.h"
#include "cuda/packed_weight.h"

namespace tessera {

inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

class GpuBench {
 protected:
  static void print(const std::string& line) { std::puts(line.c_str()), std::fflush(stdout); }

  void* allocate(int64_t bytes) { return buffers_.emplace_back(backend_->allocate(bytes)).get(); }

  template <class T>
  T* on_device(const std::vector<T>& values) {
    void* data = allocate(values.size() * sizeof(T));
    backend_->upload(data, values.data(), values.size() * sizeof(T));
    return static_cast<T*>(data);
  }

  // A packed weight is as random as any other order of the same numbers.
  Matrix random_matrix(int32_t num_rows, int32_t num_columns) {
    Weight filler{.num_outputs = round_up(num_rows, 64), .num_inputs = round_up(num_columns, 64)};
    filler.data = allocate(backend_->weight_bytes(filler));
    backend_->randomize(filler, buffers_.size(), 1);
    cuda::check(cudaDeviceSynchronize(), "setting up");
    return {filler.data, DType::bf16, num_rows, num_columns, filler.num_inputs};
  }

  // The median over replays of one graph of calls, for each call. Chained calls overlap as they do in a model, which
  // is what tuning should see; the libraries' calls do not, so neither do those that are compared with them.
  template <class Call>
  double time(size_t num_calls, bool chained, Call call) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    cuda::check(cudaStreamBeginCapture(queue_.stream(), cudaStreamCaptureModeThreadLocal), "recording");
    for (size_t i = 0; i < num_calls; ++i) {
      if (i == 0 || !chained) queue_.fence();
      call(i);
    }
    cuda::check(cudaStreamEndCapture(queue_.stream(), &graph), "recording");
    cuda::check(cudaGraphInstantiate(&instance, graph), "recording");
    cudaEvent_t start = nullptr, end = nullptr;
    cudaEventCreate(&start), cudaEventCreate(&end);
    cuda::check(cudaDeviceSynchronize(), "setting up");
    std::vector<float> milliseconds(11);
    for (float& elapsed : milliseconds) {
      cudaEventRecord(start, queue_.stream());
      cudaGraphLaunch(instance, queue_.stream());
      cudaEventRecord(end, queue_.stream());
      cuda::check(cudaEventSynchronize(end), "timing");
      cudaEventElapsedTime(&elapsed, start, end);
    }
    cudaEventDestroy(start), cudaEventDestroy(end), cudaGraphExecDestroy(instance), cudaGraphDestroy(graph);
    std::sort(milliseconds.begin() + 2, milliseconds.end());  // two warm up
    return milliseconds[6] * 1e3 / static_cast<double>(num_calls);
  }

  std::unique_ptr<Backend> backend_ = make_cuda_backend(0);
  cuda::Queue queue_{cudaStreamPerThread, cuda::describe_chip(0)};
  std::vector<Buffer> buffers_;
};

}  // namespace tessera
