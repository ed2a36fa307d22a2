// Products with a panel of codes: in integers, or by way of floats. As in product.h, the order of a result's sums does
// not depend on its tile.
#pragma once

#include "cpu/kernels/product.h"

namespace tessera::cpu {
namespace {

constexpr int vector_bytes = 4 * lanes;
constexpr int32_t low_nibbles = 0x0f0f0f0f;

// The scales and zero points of a panel's two vectors.
struct GroupHead {
  Floats scales[2];
  Floats zero_points[2];
};

inline GroupHead load_head(const std::byte* from, const Quantization& how) {
  const Ints first = load_words(from);
  const Ints second = load_words(from + vector_bytes);
  if (how.zero_points && how.codes == Codes::int4) {
    return {{Floats(first & ~15), Floats(second & ~15)}, {to_floats(first & 15), to_floats(second & 15)}};
  }
  const int implied = how.codes == Codes::int4 ? 0x0008'0008 : how.codes == Codes::int8 ? 0x0080'0080 : 0;
  const Ints pairs = how.zero_points ? load_words(from + 2 * vector_bytes) : Ints{} + implied;
  return {{Floats(first), Floats(second)}, {to_floats(pairs << 16 >> 16), to_floats(pairs >> 16)}};
}

// Ends a group, or the part of one that lies in a piece of the inputs. `scaled` is the sum over its blocks of their
// integer products times the inputs' scale.
[[gnu::always_inline]] inline void add_group(Floats scaled, const GroupHead& head, int vector, float negated_sum,
                                             float* to) {
  const Floats centred = multiply_add(head.zero_points[vector], splat(negated_sum), scaled);
  store(to + vector * lanes, multiply_add(centred, head.scales[vector], load(to + vector * lanes)));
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

// sums[row][i] += the product of a piece of a row's inputs with the same blocks of a panel.
struct CodeProduct {
  const CodedInputs* left = nullptr;  // [num_rows]
  int num_rows = 0;
  int first_block = 0;  // in the panel
  int num_blocks = 0;
  const CodePanels& panels;
  const Quantization& how;
  const std::byte* panel = nullptr;
  int spacing = 0;        // if not 0, one row takes lone_row_panels that are so many apart
  float* sums = nullptr;  // rows are sums_stride apart

  const std::byte* codes(int block) const { return panel + panels.block_offset(first_block + block); }
  int bytes() const { return static_cast<int>(codes(num_blocks) - codes(0)); }
};

constexpr int code_tile_rows = tile_rows / 2;  // each sum has an integer and a float

// The tiles of a product take turns to bring what follows it into the second-level cache, so that memory is busy for
// as long as the processor is. Each moves on by `step` bytes for every vector that it reads. So many instructions wait
// on each load that even that cache is too far, so codes are fetched once more just before they are read.
struct Prefetcher {
  static constexpr int near_bytes = 768;
  static constexpr int far_bytes = 4096;  // of a product with one tile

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
    std::memcpy(&four, inputs + row * sizeof(CodedInputs), sizeof four);
    sums[row][0] = add_products<Bits>(sums[row][0], first, four);
    sums[row][1] = add_products<Bits>(sums[row][1], second, four);
  }
}

template <int Rows, int Bits, int NumPanels>
[[gnu::always_inline]] inline void add_block(Ints (&sums)[NumPanels][Rows][2], const uint8_t* codes,
                                             const std::byte*& right, int64_t panel_bytes, Prefetcher& ahead) {
#pragma GCC unroll 8
  for (int input = 0; input < block_inputs; input += 32 / Bits, right += 2 * vector_bytes) {
#pragma GCC unroll 4
    for (int panel = 0; panel < NumPanels; ++panel) {
      ahead.fetch_two_vectors(right, panel * panel_bytes);
      const Ints a = load_words(right + panel * panel_bytes);
      const Ints b = load_words(right + panel * panel_bytes + vector_bytes);
      if constexpr (Bits == 8) {
        add_step<Rows, Bits>(sums[panel], a, b, codes + input);
      } else {
        add_step<Rows, Bits>(sums[panel], a & low_nibbles, b & low_nibbles, codes + input);
        add_step<Rows, Bits>(sums[panel], a >> 4 & low_nibbles, b >> 4 & low_nibbles, codes + input + 4);
      }
    }
    ahead.next += 2 * ahead.step;
  }
}

template <int Rows, int Bits, int NumPanels = 1>
[[gnu::noinline]] void multiply_code_tile(const CodeProduct& product, int first_row, Prefetcher ahead) {
  const CodePanels& panels = product.panels;
  const int64_t panel_bytes = product.spacing * panels.panel_bytes();
  // Inputs that came as codes have one scale, so all their blocks are summed as integers.
  const int span = Bits == 8 && product.how.input == InputCodes::int8 ? product.num_blocks : 1;
  const CodedInputs* left = product.left + first_row;
  const std::byte* right = product.codes(0);
  const std::byte* group = product.panel + panels.group_offset(product.first_block);
  int group_end = panels.group_end(product.first_block) - product.first_block;
  for (int block = 0; block < product.num_blocks; group_end += panels.blocks_per_group()) {
    const int first = block;
    Floats scaled[NumPanels][Rows][2] = {};
    for (const int end = std::min(group_end, product.num_blocks); block < end;) {
      Ints sums[NumPanels][Rows][2] = {};
      const int span_end = block + span;
      do {
        add_block<Rows, Bits>(sums, left->codes + block * block_inputs, right, panel_bytes, ahead);
      } while (++block < span_end);
#pragma GCC unroll 8
      for (int n = 0; n < NumPanels * Rows; ++n) {
        const int panel = n / Rows, row = n % Rows;
        const Floats scale = splat(left[row].scales[block - 1]);
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i) {
          Floats& total = scaled[panel][row][i];
          total = multiply_add(to_floats(totals<Bits>(sums[panel][row][i])), scale, total);
        }
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < NumPanels; ++panel) {
      const GroupHead head = load_head(group + panel * panel_bytes, product.how);
      float* to = product.sums + first_row * sums_stride + panel * product.spacing * panel_width;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row, to += sums_stride) {
        add_group(scaled[panel][row][0], head, 0, left[row].negated_sums[first], to);
        add_group(scaled[panel][row][1], head, 1, left[row].negated_sums[first], to);
      }
    }
    group = right;
    right += panels.head_bytes();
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
  const int bytes = product.bytes();
  const int num_vectors = product.num_blocks * 2 * Bits;
  Prefetcher ahead{product.codes(0) + (tiles.count == 1 ? Prefetcher::far_bytes : bytes),
                   ceil_div(bytes, tiles.count * num_vectors)};
  if (product.spacing != 0) return multiply_code_tile<1, Bits, lone_row_panels>(product, 0, ahead);
  for (int tile = 0; tile < tiles.count; ++tile, ahead.next += num_vectors * ahead.step) {
    multiply_code_rows<code_tile_rows, Bits>(product, tiles.first_row(tile), tiles.height(tile), ahead);
  }
}

}  // namespace
}  // namespace tessera::cpu
