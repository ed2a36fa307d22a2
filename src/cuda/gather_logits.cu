// Copies rows of logits from wherever the caller has them into one fp32 matrix.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/queue.h"
#include "cuda/stream.h"
#include "ops/sampling.h"

namespace tessera::cuda {
namespace {

constexpr int threads = 256, columns_per_block = 8 * threads;

// A row is aligned only to its element.
__global__ void __launch_bounds__(threads) gather_kernel(const LogitRow* rows, Matrix out) {
  const LogitRow row = rows[blockIdx.x];
  float* to = static_cast<float*>(out.data) + blockIdx.x * out.stride;
  const int first = blockIdx.y * columns_per_block, end = min(first + columns_per_block, out.num_columns);
  for (int column = first + threadIdx.x; column < end; column += threads) {
    const float logit = row.dtype == DType::fp32 ? static_cast<const float*>(row.data)[column]
                        : row.dtype == DType::fp16
                            ? __half2float(static_cast<const __half*>(row.data)[column])
                            : __bfloat162float(static_cast<const __nv_bfloat16*>(row.data)[column]);
    to[column] = logit == -INFINITY ? banned_logit : logit;
  }
}

}  // namespace

void gather_logits(cudaStream_t stream, const LogitRow* rows, const Matrix& out) {
  const dim3 grid(out.num_rows, ceil_div(out.num_columns, columns_per_block));
  void* arguments[] = {&rows, const_cast<Matrix*>(&out)};
  check(cudaLaunchKernel(gather_kernel, grid, threads, arguments, 0, stream), "gathering logits");
}

}  // namespace tessera::cuda
