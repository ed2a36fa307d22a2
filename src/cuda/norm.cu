// The residual add and the norm that follows it. A block keeps one row in registers, so each byte moves once.
#include <algorithm>

#include "cuda/common.cuh"

namespace tessera::cuda {
namespace {

constexpr int max_threads = 512;

template <class T, int pieces>
__global__ void __launch_bounds__(max_threads, pieces <= 2 ? 3 : 1) add_norm_kernel(AddNorm op) {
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

  const auto row_mean = [&](auto term) {
    float sum = 0;
    for_each_piece([&](int piece, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += term(x[piece][i]);
    });
    return reduce_block(sum, Sum{}) / width;
  };

  const int row = op.gather != nullptr ? op.gather[blockIdx.x] : blockIdx.x;
  float* residual = row_of<float>(op.residual, row);
  const auto add = [&](const Matrix& delta) {
    for_each_piece([&](int piece, int column) { x[piece] += Four::load(row_of<T>(delta, row) + column); });
  };
  if (op.delta.data != nullptr && op.delta_norm.gain != nullptr) {
    for_each_piece([&](int piece, int column) { x[piece] = Four::load(row_of<T>(op.delta, row) + column); });
    const float scale = rsqrtf(row_mean([](float value) { return value * value; }) + op.delta_norm.epsilon);
    for_each_piece([&](int piece, int column) {
      const Four delta_gain = Four::load(op.delta_norm.gain + column), before = Four::load(residual + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) x[piece][i] = before[i] + x[piece][i] * scale * delta_gain[i];
    });
  } else {
    for_each_piece([&](int piece, int column) { x[piece] = Four::load(residual + column); });
    if (op.delta.data != nullptr) add(op.delta);
  }
  if (op.second_delta.data != nullptr) add(op.second_delta);
  if (op.delta.data != nullptr && op.gather == nullptr) {
    for_each_piece([&](int piece, int column) { x[piece].store(residual + column); });
  }

  const float mean = op.norm.kind == NormKind::layer ? row_mean([](float value) { return value; }) : 0;
  const float scale = rsqrtf(row_mean([&](float value) { return (value - mean) * (value - mean); }) + op.norm.epsilon);
  const bool quantizes = op.quantized.codes.data != nullptr;
  for_each_piece([&](int piece, int column) {
    Four& y = x[piece];
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] = (y[i] - mean) * scale * gain[piece][i];
    if (op.norm.bias != nullptr) y += Four::load(op.norm.bias + column);
    if (!quantizes || op.quantized.keep_plain) y.store(row_of<T>(op.out, blockIdx.x) + column);
    if (op.carry != 0)
      Four{op.carry * y[0], op.carry * y[1], op.carry * y[2], op.carry * y[3]}.store(residual + column);
  });
  if (!quantizes) return;

  float largest = 0;
  for_each_piece([&](int piece, int) { largest = fmaxf(largest, x[piece].largest_magnitude()); });
  const float factor = scale_row(op.quantized, blockIdx.x, largest);
  for_each_piece([&](int piece, int column) { x[piece].store_codes(op.quantized.codes, blockIdx.x, column, factor); });
}

}  // namespace

void add_norm(Queue& queue, const AddNorm& op) {
  static_assert(max_norm_width == 8 * max_threads * 4);
  const int num_fours = op.out.num_columns / 4;
  const int pieces = num_fours <= 2 * max_threads ? 2 : num_fours <= 4 * max_threads ? 4 : 8;
  const Launch how{.grid = dim3(op.out.num_rows), .threads = round_up(ceil_div(num_fours, pieces), 32)};
  with_activations(op.out.dtype, [&]<class T> {
    const auto kernel = pieces == 2   ? add_norm_kernel<T, 2>
                        : pieces == 4 ? add_norm_kernel<T, 4>
                                      : add_norm_kernel<T, 8>;
    enqueue(queue, "normalising", kernel, how, op);
  });
}

}  // namespace tessera::cuda
