// Products with a panel of codes: in integers, or by way of floats. As in product.h, the order of a result's sums does
// not depend on its tile.
#pragma once

#include "cpu/kernels/product.h"

namespace tessera::cpu {
namespace {

constexpr int vector_bytes = 4 * lanes;

// The scales and zero points of a panel's two vectors.
struct GroupHead {
  Floats scales[2];
  Floats zero_points[2];
};

inline GroupHead load_head(const std::byte* from, const Quantization& how) {
  const int implied = how.codes == Codes::int4 ? 0x0008'0008 : how.codes == Codes::int8 ? 0x0080'0080 : 0;
  const Ints pairs = how.zero_points ? load_words(from + 2 * vector_bytes) : Ints{} + implied;
  return {{Floats(load_words(from)), Floats(load_words(from + vector_bytes))},
          {to_floats(pairs << 16 >> 16), to_floats(pairs >> 16)}};
}

// Writes whole blocks of a panel's elements, as `multiply` takes them.
inline void dequantize(const CodePanels& panels, const Quantization& how, const std::byte* panel, int first_block,
                       int num_blocks, float* to) {
  const int bits = how.codes == Codes::int4 ? 4 : 8;
  for (int block = first_block; block < first_block + num_blocks; ++block) {
    const GroupHead head = load_head(panel + panels.group_offset(block), how);
    const std::byte* from = panel + panels.block_offset(block);
    for (int step = 0; step < bits; ++step, from += 2 * vector_bytes) {
      for (int input = 0; input < 32 / bits; ++input, to += panel_width) {
        for (int i = 0; i < 2; ++i) {
          const Ints codes = load_words(from + i * vector_bytes) >> (input % 4 * 8 + input / 4 * 4) & ((1 << bits) - 1);
          const Floats values = how.codes == Codes::fp8 ? fp8_values(codes) : to_floats(codes) - head.zero_points[i];
          store(to + i * lanes, values * head.scales[i]);
        }
      }
    }
  }
}

// sums[row][i] += the product of some blocks of a row's inputs with the same blocks of a panel.
struct CodeProduct {
  const InputBlock* left = nullptr;  // rows are depth_blocks apart
  int num_rows = 0;
  int first_block = 0;  // in the panel
  int num_blocks = 0;
  int span = 1;  // blocks that are summed as integers: the first has the scale and the sum of all. 1 in int4
  const CodePanels& panels;
  const Quantization& how;
  const std::byte* panel = nullptr;
  float* sums = nullptr;
  int sums_stride = 0;
};

constexpr int code_tile_rows = tile_rows * 2 / 3;

template <int Rows, int Bits>
[[gnu::always_inline]] inline void add_step(Ints (&sums)[Rows][2], Ints first, Ints second, const uint8_t* inputs) {
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    int32_t four;
    std::memcpy(&four, inputs + row * depth_blocks * sizeof(InputBlock), sizeof four);
    sums[row][0] = add_products<Bits>(sums[row][0], first, four);
    sums[row][1] = add_products<Bits>(sums[row][1], second, four);
  }
}

// Prefetches `ahead_step` bytes from `ahead` on for each vector that it reads.
template <int Rows, int Bits>
void multiply_code_tile(const CodeProduct& product, int first_row, const std::byte* ahead, int ahead_step) {
  for (int first = 0; first < product.num_blocks; first += product.span) {
    const InputBlock* left = product.left + first_row * depth_blocks + first;
    const std::byte* right = product.panel + product.panels.block_offset(product.first_block + first);
    Ints sums[Rows][2] = {};
    const InputBlock* end = left + (Bits == 4 ? 1 : std::min(product.span, product.num_blocks - first));
    for (const InputBlock* block = left; block != end; ++block) {
#pragma GCC unroll 2
      for (int input = 0; input < block_inputs; input += 32 / Bits, right += 2 * vector_bytes) {
        for (int i = 0; i < 2; i += 64 / vector_bytes) __builtin_prefetch(ahead + i * ahead_step, 0, 2);
        ahead += 2 * ahead_step;
        const Ints a = load_words(right);
        const Ints b = load_words(right + vector_bytes);
        if constexpr (Bits == 8) {
          add_step<Rows, Bits>(sums, a, b, block->codes + input);
        } else {
          constexpr int32_t nibbles = 0x0f0f0f0f;
          add_step<Rows, Bits>(sums, a & nibbles, b & nibbles, block->codes + input);
          add_step<Rows, Bits>(sums, a >> 4 & nibbles, b >> 4 & nibbles, block->codes + input + 4);
        }
      }
    }
    const GroupHead head =
        load_head(product.panel + product.panels.group_offset(product.first_block + first), product.how);
    const int stride = product.sums_stride;
    float* to = product.sums + first_row * stride;
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row, to += stride) {
      const Floats negated_sum = splat(left[row * depth_blocks].negated_sum);
      const Floats scale = splat(left[row * depth_blocks].scale);
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const Floats centred = multiply_add(head.zero_points[i], negated_sum, to_floats(totals<Bits>(sums[row][i])));
        store(to + i * lanes, multiply_add(centred, head.scales[i] * scale, load(to + i * lanes)));
      }
    }
  }
}

template <int MaxRows, int Bits>
inline void multiply_code_rows(const CodeProduct& product, int first_row, int num_rows, const std::byte* ahead,
                               int ahead_step) {
  if (num_rows == MaxRows) return multiply_code_tile<MaxRows, Bits>(product, first_row, ahead, ahead_step);
  if constexpr (MaxRows > 1) multiply_code_rows<MaxRows - 1, Bits>(product, first_row, num_rows, ahead, ahead_step);
}

// The tiles take turns to prefetch what follows, so that memory is busy for as long as the processor is.
template <int Bits>
void multiply_codes(const CodeProduct& product) {
  const Tiles tiles(product.num_rows, code_tile_rows);
  const int begin = product.panels.block_offset(product.first_block);
  const int num_vectors = product.num_blocks * 2 * Bits;
  const int bytes = product.panels.block_offset(product.first_block + product.num_blocks) - begin;
  const int ahead_step = ceil_div(bytes, tiles.count * num_vectors);
  const std::byte* ahead = product.panel + begin + (tiles.count == 1 ? prefetch_bytes : bytes);
  for (int tile = 0; tile < tiles.count; ++tile, ahead += num_vectors * ahead_step) {
    multiply_code_rows<code_tile_rows, Bits>(product, tiles.first_row(tile), tiles.height(tile), ahead, ahead_step);
  }
}

}  // namespace
}  // namespace tessera::cpu
