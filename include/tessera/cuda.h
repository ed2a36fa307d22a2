// Optional, and the only public header that needs CUDA's: joins the caller's own streams, events and 16-bit floats to
// Tessera's. It needs a library built with CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include "tessera/dtype.h"
#include "tessera/stream.h"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier)

namespace tessera {

template <>
struct DTypeOf<__half> : std::integral_constant<DType, DType::fp16> {};
template <>
struct DTypeOf<__nv_bfloat16> : std::integral_constant<DType, DType::bf16> {};

enum class Ownership : uint8_t {
  borrow,  // the caller destroys it, after every handle, and every buffer that a stream allocated
  take,    // the last handle destroys it
};

// `gpu` is the index of the device that it was made on.
Stream wrap_stream(cudaStream_t stream, int gpu, Ownership ownership = Ownership::borrow);
StreamEvent wrap_event(cudaEvent_t event, Ownership ownership = Ownership::borrow);

// Throws an Error for a stream on the CPU.
cudaStream_t native_handle(const Stream& stream);
// Null if no GPU's stream has recorded it.
cudaEvent_t native_handle(const StreamEvent& event);

}  // namespace tessera
