// Opens the public Stream on a GPU.
#pragma once

#include "base/stream_driver.h"
#include "tessera/cuda.h"

namespace tessera::cuda {

enum class DeviceMemory : uint8_t {
  pooled,
  direct,  // for memory that is planned once: other processes can map it, and the GPU has it back as soon as it is
           // freed
};

Stream open_stream(int index, int priority, DeviceMemory device_memory);

// As StreamDriver describes it.
void gather_logits(cudaStream_t stream, const LogitRow* rows, const Matrix& out);

}  // namespace tessera::cuda
