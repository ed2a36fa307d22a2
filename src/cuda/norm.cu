// The residual add and the norm that follows it, with a block for each row.
#include "cuda/norm.cuh"

namespace tessera::cuda {
namespace {

template <class T, int pieces>
__global__ void __launch_bounds__(max_norm_threads, pieces <= 2 ? 3 : 1) add_norm_kernel(AddNorm op) {
  allow_next_kernel();
  add_norm_row<T, pieces>(op, blockIdx.x, [] { wait_for_previous_kernel(); });
}

}  // namespace

void add_norm(Queue& queue, const AddNorm& op) {
  const NormBlock block = norm_block(op.out.num_columns);
  const int pieces = block.pieces;
  const Launch how{.grid = dim3(op.out.num_rows), .threads = block.threads};
  with_activations(op.out.dtype, [&]<class T> {
    const auto kernel = pieces == 2   ? add_norm_kernel<T, 2>
                        : pieces == 4 ? add_norm_kernel<T, 4>
                                      : add_norm_kernel<T, 8>;
    enqueue(queue, "normalising", kernel, how, op);
  });
}

}  // namespace tessera::cuda
