// The residual add and the norm that follows it, with a block for each row.
#include "cuda/norm.cuh"

namespace tessera::cuda {
namespace {

template <class T, int pieces, bool rehearses>
__global__ void __launch_bounds__(max_norm_threads, pieces > 2  ? 1
                                                    : rehearses ? 2
                                                                : 3) add_norm_kernel(AddNorm op) {
  allow_next_kernel();
  add_norm_row<T, pieces, rehearses>(op, blockIdx.x);
}

}  // namespace

void add_norm(Queue& queue, const AddNorm& op) {
  const NormBlock block = norm_block(op.out.num_columns);
  const Launch how{.grid = dim3(op.out.num_rows), .threads = block.threads};
  with_activations(op.out.dtype, [&]<class T> {
    const auto kernel = block.pieces > 2
                            ? block.pieces == 4 ? add_norm_kernel<T, 4, false> : add_norm_kernel<T, 8, false>
                        : is_rehearsed(op.out.num_rows) ? add_norm_kernel<T, 2, true>
                                                        : add_norm_kernel<T, 2, false>;
    enqueue(queue, "normalising", kernel, how, op);
  });
}

}  // namespace tessera::cuda
