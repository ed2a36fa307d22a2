// The residual add and the norm that follows it. A block keeps one row in registers, so each byte moves once.
#include <algorithm>

#include "cuda/common.cuh"

namespace tessera::cuda {
namespace {

constexpr int max_threads = 512;

template <Half T, int pieces>
__global__ void __launch_bounds__(max_threads) add_norm_kernel(AddNorm op) {
  const int width = op.out.num_columns;
  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const int column = (piece * blockDim.x + threadIdx.x) * 8;
      if (column < width) visit(piece, column);
    }
  };

  allow_next_kernel();
  Eight gain[pieces], x[pieces];
  for_each_piece([&](int piece, int column) { gain[piece] = load_eight(op.norm.gain + column); });
  wait_for_previous_kernel();

  const int row = op.gather != nullptr ? op.gather[blockIdx.x] : blockIdx.x;
  float* residual = row_of<float>(op.residual, row);
  for_each_piece([&](int piece, int column) { x[piece] = load_eight(residual + column); });
  if (op.delta.data != nullptr) {
    for_each_piece([&](int piece, int column) { x[piece] += load_eight(row_of<T>(op.delta, row) + column); });
    if (op.gather == nullptr) for_each_piece([&](int piece, int column) { store_eight(residual + column, x[piece]); });
  }

  const auto row_mean = [&](auto term) {
    float sum = 0;
    for_each_piece([&](int piece, int) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += term(x[piece][i]);
    });
    return reduce_block(sum, Sum{}) / width;
  };
  const float mean = op.norm.kind == NormKind::layer ? row_mean([](float value) { return value; }) : 0;
  const float scale = rsqrtf(row_mean([&](float value) { return (value - mean) * (value - mean); }) + op.norm.epsilon);

  for_each_piece([&](int piece, int column) {
    Eight y;
#pragma unroll
    for (int i = 0; i < 8; ++i) y[i] = (x[piece][i] - mean) * scale * gain[piece][i];
    if (op.norm.bias != nullptr) y += load_eight(op.norm.bias + column);
    store_eight(row_of<T>(op.out, blockIdx.x) + column, y);
  });
}

}  // namespace

void add_norm(Queue& queue, const AddNorm& op) {
  static_assert(max_norm_width == 4 * max_threads * 8);
  const int num_eights = op.out.num_columns / 8;
  const int pieces = num_eights <= max_threads ? 1 : num_eights <= 2 * max_threads ? 2 : 4;
  const Launch how{.grid = dim3(op.out.num_rows), .threads = round_up(ceil_div(num_eights, pieces), 32)};
  with_half(op.out.dtype, [&]<class T> {
    const auto kernel = pieces == 1   ? add_norm_kernel<T, 1>
                        : pieces == 2 ? add_norm_kernel<T, 2>
                                      : add_norm_kernel<T, 4>;
    enqueue(queue, "normalising", kernel, how, op);
  });
}

}  // namespace tessera::cuda
