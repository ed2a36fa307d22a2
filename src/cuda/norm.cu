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
      const int column = (piece * blockDim.x + threadIdx.x) * 4;
      if (column < width) visit(piece, column);
    }
  };

  allow_next_kernel();
  Four gain[pieces], x[pieces];
  for_each_piece([&](int piece, int column) { gain[piece] = Four::load(op.norm.gain + column); });
  wait_for_previous_kernel();

  const int row = op.gather != nullptr ? op.gather[blockIdx.x] : blockIdx.x;
  float* residual = row_of<float>(op.residual, row);
  for_each_piece([&](int piece, int column) { x[piece] = Four::load(residual + column); });
  if (op.delta.data != nullptr) {
    for_each_piece([&](int piece, int column) { x[piece] += Four::load(row_of<T>(op.delta, row) + column); });
    if (op.gather == nullptr) for_each_piece([&](int piece, int column) { x[piece].store(residual + column); });
  }

  const auto row_mean = [&](auto term) {
    float sum = 0;
    for_each_piece([&](int piece, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += term(x[piece][i]);
    });
    return reduce_block(sum, Sum{}) / width;
  };
  const float mean = op.norm.kind == NormKind::layer ? row_mean([](float value) { return value; }) : 0;
  const float scale = rsqrtf(row_mean([&](float value) { return (value - mean) * (value - mean); }) + op.norm.epsilon);

  for_each_piece([&](int piece, int column) {
    Four y;
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] = (x[piece][i] - mean) * scale * gain[piece][i];
    if (op.norm.bias != nullptr) y += Four::load(op.norm.bias + column);
    y.store(row_of<T>(op.out, blockIdx.x) + column);
  });
}

}  // namespace

void add_norm(Queue& queue, const AddNorm& op) {
  static_assert(max_norm_width == 8 * max_threads * 4);
  const int num_fours = op.out.num_columns / 4;
  const int pieces = num_fours <= 2 * max_threads ? 2 : num_fours <= 4 * max_threads ? 4 : 8;
  const Launch how{.grid = dim3(op.out.num_rows), .threads = round_up(ceil_div(num_fours, pieces), 32)};
  with_half(op.out.dtype, [&]<class T> {
    const auto kernel = pieces == 2   ? add_norm_kernel<T, 2>
                        : pieces == 4 ? add_norm_kernel<T, 4>
                                      : add_norm_kernel<T, 8>;
    enqueue(queue, "normalising", kernel, how, op);
  });
}

}  // namespace tessera::cuda
