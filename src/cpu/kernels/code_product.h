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

// sums[row][panel * panel_width + i] += the product of some blocks of a row's inputs with the same blocks of a panel.
struct CodeProduct {
  const InputBlock* left = nullptr;  // rows are depth_blocks apart
  int num_rows = 0;
  int first_block = 0;  // in the panel
  int num_blocks = 0;
  int span = 1;  // 1, or in int8 all: blocks summed as integers, of which the first has the scale and the whole sum
  const CodePanels& panels;
  const Quantization& how;
  const std::byte* panel = nullptr;
  int num_panels = 1;     // or, for one row, lone_row_panels
  float* sums = nullptr;  // rows are sums_stride apart
};

constexpr int code_tile_rows = tile_rows * 2 / 3;

// The tiles of a product take turns to bring what follows it into the second-level cache, so that memory is busy for
// as long as the processor is. Each moves on by `step` bytes for every vector that it reads. So many instructions wait
// on each load that even that cache is too far, so codes are fetched once more just before they are read.
struct Prefetcher {
  static constexpr int near_bytes = 768;
  static constexpr int far_bytes = 2048;  // of a product with one tile

  const std::byte* next = nullptr;
  int64_t step = 0;

  // Both are `offset` further on, in another panel.
  void fetch_two_vectors(const std::byte* read, int64_t offset) const {
    for (int i = 0; i < 2; i += 64 / vector_bytes) {
      __builtin_prefetch(next + offset + i * step, 0, 2);
      __builtin_prefetch(read + offset + near_bytes + i * vector_bytes, 0, 3);
    }
  }
};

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

template <int Rows, int Bits, int NumPanels>
[[gnu::always_inline]] inline void add_block(Ints (&sums)[NumPanels][Rows][2], const InputBlock& left,
                                             const std::byte*& right, int64_t panel_bytes, Prefetcher& ahead) {
  constexpr int32_t nibbles = 0x0f0f0f0f;
#pragma GCC unroll 8
  for (int input = 0; input < block_inputs; input += 32 / Bits, right += 2 * vector_bytes) {
#pragma GCC unroll 4
    for (int panel = 0; panel < NumPanels; ++panel) {
      ahead.fetch_two_vectors(right, panel * panel_bytes);
      const Ints a = load_words(right + panel * panel_bytes);
      const Ints b = load_words(right + panel * panel_bytes + vector_bytes);
      if constexpr (Bits == 8) {
        add_step<Rows, Bits>(sums[panel], a, b, left.codes + input);
      } else {
        add_step<Rows, Bits>(sums[panel], a & nibbles, b & nibbles, left.codes + input);
        add_step<Rows, Bits>(sums[panel], a >> 4 & nibbles, b >> 4 & nibbles, left.codes + input + 4);
      }
    }
    ahead.next += 2 * ahead.step;
  }
}

template <int Rows, int Bits>
[[gnu::always_inline]] inline void add_scaled(const Ints (&sums)[Rows][2], const InputBlock* left,
                                              const GroupHead& head, float* to) {
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row, left += depth_blocks, to += sums_stride) {
    const Floats negated_sum = splat(left->negated_sum);
    const Floats scale = splat(left->scale);
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const Floats centred = multiply_add(head.zero_points[i], negated_sum, to_floats(totals<Bits>(sums[row][i])));
      store(to + i * lanes, multiply_add(centred, head.scales[i] * scale, load(to + i * lanes)));
    }
  }
}

template <int Rows, int Bits, int NumPanels = 1>
[[gnu::noinline]] void multiply_code_tile(const CodeProduct& product, int first_row, Prefetcher ahead) {
  const CodePanels& panels = product.panels;
  const int64_t panel_bytes = panels.panel_bytes();
  const int span = Bits == 4 ? 1 : product.span;
  const InputBlock* left = product.left + first_row * depth_blocks;
  const InputBlock* end = left + product.num_blocks;
  const std::byte* right = product.panel + panels.block_offset(product.first_block);
  const std::byte* group = product.panel + panels.group_offset(product.first_block);
  float* to = product.sums + first_row * sums_stride;
  int64_t in_group = panels.blocks_per_group() - product.first_block % panels.blocks_per_group();
  for (; left != end; group = right, right += panels.head_bytes(), in_group = panels.blocks_per_group()) {
    GroupHead heads[NumPanels];
#pragma GCC unroll 4
    for (int panel = 0; panel < NumPanels; ++panel) heads[panel] = load_head(group + panel * panel_bytes, product.how);
    for (const InputBlock* group_end = left + std::min(in_group, end - left); left != group_end; left += span) {
      Ints sums[NumPanels][Rows][2] = {};
      int block = 0;
      do {
        add_block<Rows, Bits>(sums, left[block], right, panel_bytes, ahead);
      } while (++block < span);
#pragma GCC unroll 4
      for (int panel = 0; panel < NumPanels; ++panel) {
        add_scaled<Rows, Bits>(sums[panel], left, heads[panel], to + panel * panel_width);
      }
    }
  }
}

template <int MaxRows, int Bits>
inline void multiply_code_rows(const CodeProduct& product, int first_row, int num_rows, Prefetcher ahead) {
  if (num_rows == MaxRows) return multiply_code_tile<MaxRows, Bits>(product, first_row, ahead);
  if constexpr (MaxRows > 1) multiply_code_rows<MaxRows - 1, Bits>(product, first_row, num_rows, ahead);
}

template <int Bits>
void multiply_codes(const CodeProduct& product) {
  const Tiles tiles(product.num_rows, code_tile_rows);
  const int begin = product.panels.block_offset(product.first_block);
  const int bytes = product.panels.block_offset(product.first_block + product.num_blocks) - begin;
  const int num_vectors = product.num_blocks * 2 * Bits;
  Prefetcher ahead{product.panel + begin + (tiles.count == 1 ? Prefetcher::far_bytes : bytes),
                   ceil_div(bytes, tiles.count * num_vectors)};
  if (product.num_panels > 1) return multiply_code_tile<1, Bits, lone_row_panels>(product, 0, ahead);
  for (int tile = 0; tile < tiles.count; ++tile, ahead.next += num_vectors * ahead.step) {
    multiply_code_rows<code_tile_rows, Bits>(product, tiles.first_row(tile), tiles.height(tile), ahead);
  }
}

}  // namespace
}  // namespace tessera::cpu
