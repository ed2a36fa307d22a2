// The tensor memory accelerator: describing an array on the host, and copying boxes of it on the device.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "tessera/tile/arch/sync.cuh"

namespace tessera::tile::detail {

// Three dimensions of 16-bit elements, or pairs of 8-bit ones, the contiguous one first. Loads outside the extents give
// zeros, and stores there are dropped. The box's first dimension spans one swizzled panel: 32, 64 or 128 bytes.
struct TensorMapShape {
  const void* data = nullptr;
  std::array<int64_t, 3> extents{};
  std::array<int64_t, 2> strides{};  // of the second and third dimensions, in elements: multiples of 8
  std::array<int32_t, 3> box{};
};

inline cudaError_t encode_tensor_map(CUtensorMap& map, const TensorMapShape& shape) {
  // Found through the runtime, so that programs link and start without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  cuuint64_t extents[3], stride_bytes[2];
  cuuint32_t box[3];
  const cuuint32_t steps[3] = {1, 1, 1};
  for (int i = 0; i < 3; ++i) extents[i] = shape.extents[i], box[i] = shape.box[i];
  for (int i = 0; i < 2; ++i) stride_bytes[i] = shape.strides[i] * 2;
  const CUtensorMapSwizzle swizzle = box[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(shape.data), extents,
                                 stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// A row-major matrix, as the first two dimensions.
inline TensorMapShape matrix_shape(const void* data, int64_t num_rows, int64_t num_columns, int64_t stride,
                                   int32_t box_rows, int32_t box_columns) {
  return {data, {num_columns, num_rows, 1}, {stride, stride}, {box_columns, box_rows, 1}};
}

// L2 cache policies, as `createpolicy.fractional` encodes them. Data that is read once should not push out the rest.
enum class Reuse : uint64_t { normal = 0x1000000000000000, once = 0x12f0000000000000 };

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void tma_load(void* to, const CUtensorMap& map, int3 at, Barrier& barrier,
                                Reuse reuse = Reuse::normal) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&barrier)), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// Consecutive bytes, with no map. Both addresses and the size are multiples of 16.
__device__ inline void bulk_load(void* to, const void* from, int bytes, Barrier& barrier, Reuse reuse = Reuse::normal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// Lands at the same place, and counts on the same barrier, in each block whose rank is in the mask.
__device__ inline void tma_multicast(void* to, const CUtensorMap& map, int3 at, Barrier& barrier, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&barrier)), "h"(ranks)
      : "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, int3 at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(shared_address(from))
               : "memory");
}

// Closes a group of this thread's stores, which may be empty.
__device__ inline void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last `pending` groups of stores have read their shared memory.
template <int pending>
__device__ inline void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

}  // namespace tessera::tile::detail
