// The residual add and the norm of one row. A block keeps the row in registers, so each byte moves once.
#pragma once

#include "cuda/rehearsal.cuh"

namespace tessera::cuda {

inline constexpr int max_norm_threads = 512;

// Each thread holds `pieces` runs of four elements.
struct NormBlock {
  int pieces = 0;
  int threads = 0;
};

constexpr NormBlock norm_block(int width) {
  static_assert(max_norm_width == 8 * max_norm_threads * 4);
  const int num_fours = width / 4;
  const int pieces = num_fours <= 2 * max_norm_threads ? 2 : num_fours <= 4 * max_norm_threads ? 4 : 8;
  return {pieces, round_up(ceil_div(num_fours, pieces), 32)};
}

// Waits for the kernel before, once it has read its gains. A rehearsal follows `gather` earlier than that, so only
// `prepare` or a copy may have written it.
template <class T, int pieces, bool rehearses = false>
__device__ __forceinline__ void add_norm_row(const AddNorm& op, int out_row) {
  const int width = op.out.num_columns;
  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const int column = (piece * blockDim.x + threadIdx.x) * 4;
      if (column < width) visit(piece, column);
    }
  };

  Four gain[pieces], x[pieces];
  for_each_piece([&](int piece, int column) { gain[piece] = Four::load(op.norm.gain + column); });

  const auto load = [](const auto* from) { return rehearses ? Four::load_past_l1(from) : Four::load(from); };
  const auto row_mean = [&](auto term) {
    float sum = 0;
    for_each_piece([&](int piece, int) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += term(x[piece][i]);
    });
    return reduce_block(sum, Sum{}) / width;
  };

  after_previous_kernel<rehearses>([&](bool real) {
    const int row = op.gather != nullptr ? op.gather[out_row] : out_row;
    float* residual = row_of<float>(op.residual, row);
    const T* delta = row_of<T>(op.delta, op.delta_is_gathered ? out_row : row);
    const auto add = [&](const T* from) {
      for_each_piece([&](int piece, int column) { x[piece] += load(from + column); });
    };
    if (op.delta.data != nullptr && op.delta_norm.gain != nullptr) {
      for_each_piece([&](int piece, int column) { x[piece] = load(delta + column); });
      const float scale = rsqrtf(row_mean([](float value) { return value * value; }) + op.delta_norm.epsilon);
      for_each_piece([&](int piece, int column) {
        const Four delta_gain = Four::load(op.delta_norm.gain + column), before = load(residual + column);
#pragma unroll
        for (int i = 0; i < 4; ++i) x[piece][i] = before[i] + x[piece][i] * scale * delta_gain[i];
      });
    } else {
      for_each_piece([&](int piece, int column) { x[piece] = load(residual + column); });
      if (op.delta.data != nullptr) add(delta);
    }
    if (op.second_delta.data != nullptr) add(row_of<T>(op.second_delta, row));
    if (op.delta.data != nullptr && op.gather == nullptr) {
      for_each_piece([&](int piece, int column) {
        if (real) x[piece].store(residual + column);
      });
    }

    const float mean = op.norm.kind == NormKind::layer ? row_mean([](float value) { return value; }) : 0;
    const float scale =
        rsqrtf(row_mean([&](float value) { return (value - mean) * (value - mean); }) + op.norm.epsilon);
    const bool quantizes = op.quantized.codes.data != nullptr;
    for_each_piece([&](int piece, int column) {
      Four& y = x[piece];
#pragma unroll
      for (int i = 0; i < 4; ++i) y[i] = (y[i] - mean) * scale * gain[piece][i];
      if (op.norm.bias != nullptr) y += Four::load(op.norm.bias + column);
      if (real && (!quantizes || op.quantized.keep_plain)) y.store(row_of<T>(op.out, out_row) + column);
      if (real && op.carry != 0)
        Four{op.carry * y[0], op.carry * y[1], op.carry * y[2], op.carry * y[3]}.store(residual + column);
    });
    if (!quantizes) return;

    float largest = 0;
    for_each_piece([&](int piece, int) { largest = fmaxf(largest, x[piece].largest_magnitude()); });
    const float factor = scale_row(op.quantized, out_row, largest, real);
    for_each_piece(
        [&](int piece, int column) { x[piece].store_codes(op.quantized.codes, out_row, column, factor, real); });
  });
}

}  // namespace tessera::cuda
