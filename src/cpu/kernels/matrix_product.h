// `linear` with AMX, whose eight registers each hold a matrix of up to 16 rows of 64 bytes. Sixteen steps of a panel's
// vector are such a matrix as they lie. The vector layer adds:
//   shape_matrices, release_matrices         around each task
//   clear_matrix, load_matrix, store_matrix  as named
//   multiply_matrices                        sums += left * right, in bf16 or in signed times unsigned bytes
// Integer products have the bits of code_product.h's, which takes a lone row. bf16 ones round otherwise
// than pair_product.h's, so even one row is multiplied here.
#pragma once

#include "cpu/kernels/pair_product.h"

namespace tessera::cpu {
namespace {

constexpr int panel_step_bytes = 2 * vector_bytes;

// Registers 0 to 3 are sums, 4 and 5 left operands and 6 and 7 right ones.
class Matrices {
 public:
  Matrices(int num_rows, int depth_bytes) {
    MatrixShapes shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.rows[i] = i < 6 ? std::min(num_rows, matrix_rows) : depth_bytes / 4;
      shapes.row_bytes[i] = i == 4 || i == 5 ? depth_bytes : vector_bytes;
    }
    shape_matrices(shapes);
  }
  ~Matrices() { release_matrices(); }
};

// Brings the next piece of the weight into the second-level cache in `num_turns` calls. From one place at a time, a
// core would read a third less.
class PieceFetcher {
 public:
  PieceFetcher(const std::byte* piece, int bytes, int num_turns)
      : next_(piece),
        turn_bytes_(64 * ceil_div(bytes, 64 * num_streams * num_turns)),
        stream_bytes_(turn_bytes_ * num_turns) {}

  void take_turn() {
    for (const std::byte* end = next_ + turn_bytes_; next_ != end; next_ += 64) {
      for (int stream = 0; stream < num_streams; ++stream) __builtin_prefetch(next_ + stream * stream_bytes_, 0, 2);
    }
  }

 private:
  static constexpr int num_streams = 8;

  const std::byte* next_;
  int turn_bytes_;
  int stream_bytes_;
};

// A piece of a panel that has no group's head within it, as matrices. If the last is short, it is copied and padded.
struct PanelPiece {
  PanelPiece(const std::byte* start, int bytes, ThreadScratch& scratch)
      : first(start), count(ceil_div(bytes, matrix_bytes)), last(start + (count - 1) * matrix_bytes) {
    if (const int rest = bytes % matrix_bytes; rest != 0) {
      auto* padded = reinterpret_cast<std::byte*>(scratch.right);
      std::fill(std::copy_n(last, rest, padded), padded + matrix_bytes, std::byte{});
      last = padded;
    }
  }

  static constexpr int matrix_bytes = matrix_rows * panel_step_bytes;
  const std::byte* first;
  int count;
  const std::byte* last;
};

// Adds to registers 0 and 1 and, if there is a lower matrix of rows, to 2 and 3.
template <class Piece>
void multiply_piece(const Piece* rows, bool has_lower, const PanelPiece& piece, PieceFetcher& ahead) {
  const auto* left = reinterpret_cast<const std::byte*>(rows);
  for (int i = 0; i < piece.count; ++i, left += vector_bytes) {
    const std::byte* right = i + 1 < piece.count ? piece.first + i * piece.matrix_bytes : piece.last;
    load_matrix<4>(left, sizeof(Piece));
    load_matrix<6>(right, panel_step_bytes);
    multiply_matrices<Piece, 0, 4, 6>();
    load_matrix<7>(right + vector_bytes, panel_step_bytes);
    multiply_matrices<Piece, 1, 4, 7>();
    if (has_lower) {
      load_matrix<5>(left + matrix_rows * sizeof(Piece), sizeof(Piece));
      multiply_matrices<Piece, 2, 5, 6>();
      multiply_matrices<Piece, 3, 5, 7>();
    }
    ahead.take_turn();
  }
}

// Calls `visit(register, offset)` for the sums in use, where `offset` is their corner's in rows `stride` apart.
template <class Visit>
void for_each_sum(bool has_lower, int stride, const Visit& visit) {
  visit(std::integral_constant<int, 0>{}, 0);
  visit(std::integral_constant<int, 1>{}, lanes);
  if (!has_lower) return;
  visit(std::integral_constant<int, 2>{}, matrix_rows * stride);
  visit(std::integral_constant<int, 3>{}, matrix_rows * stride + lanes);
}

inline void sum_pair_matrices(const Linear& op, const LinearTask& task, ThreadScratch& scratch) {
  const Matrices matrices(task.rows.count, vector_bytes);
  const int64_t panel_bytes = 2 * Panels(op.weight, {.lanes = lanes, .pairs_inputs = true}).panel_elements();
  const auto locate = [&](int panel, int input) {
    return static_cast<const std::byte*>(op.weight.data) +
           (task.expert_panel + task.first_panel + panel) * panel_bytes + input / 2 * panel_step_bytes;
  };
  const auto multiply_panel = [&](int panel, int input) {
    const std::byte* next = panel + 1 < task.num_panels ? locate(panel + 1, input) : locate(0, input + block_depth);
    const int bytes = ceil_div(std::min(block_depth, op.weight.num_inputs - input), 2) * panel_step_bytes;
    const PanelPiece piece(locate(panel, input), bytes, scratch);
    PieceFetcher ahead(next, bytes, piece.count * ceil_div(task.rows.count, 2 * matrix_rows));
    for (int row = 0; row < task.rows.count; row += 2 * matrix_rows) {
      const bool has_lower = row + matrix_rows < task.rows.count;
      float* sums = scratch.sums + row * sums_stride + panel * panel_width;
      for_each_sum(has_lower, sums_stride, [&](auto sum, int offset) {
        input == 0 ? clear_matrix<sum>() : load_matrix<sum>(sums + offset, 4 * sums_stride);
      });
      multiply_piece(task.pieces<PairedInputs>(input) + row, has_lower, piece, ahead);
      for_each_sum(has_lower, sums_stride,
                   [&](auto sum, int offset) { store_matrix<sum>(sums + offset, 4 * sums_stride); });
    }
  };
  for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
    for (int panel = 0; panel < task.num_panels; ++panel) multiply_panel(panel, input);
  }
}

// For inputs that came as codes, whose blocks have one scale.
inline void multiply_code_matrices(const CodeProduct& product, ThreadScratch& scratch) {
  const PanelPiece piece(product.codes(0), product.num_blocks * block_inputs * panel_width, scratch);
  PieceFetcher ahead(product.codes(product.num_blocks), product.bytes(),
                     piece.count * ceil_div(product.num_rows, 2 * matrix_rows));
  const GroupHead head = load_head(product.panel, product.how);
  for (int first = 0; first < product.num_rows; first += 2 * matrix_rows) {
    const int num_rows = std::min(product.num_rows - first, 2 * matrix_rows);
    const bool has_lower = num_rows > matrix_rows;
    alignas(64) int32_t sums[2 * matrix_rows * panel_width];
    for_each_sum(has_lower, panel_width, [](auto sum, int) { clear_matrix<sum>(); });
    multiply_piece(product.left + first, has_lower, piece, ahead);
    for_each_sum(has_lower, panel_width,
                 [&](auto sum, int offset) { store_matrix<sum>(sums + offset, 4 * panel_width); });
    for (int row = 0; row < num_rows; ++row) {
      for (int i = 0; i < 2; ++i) {
        add_group(to_floats(load_words(sums + row * panel_width + i * lanes)), head, i,
                  product.left[first + row].negated_sums[0], product.sums + (first + row) * sums_stride);
      }
    }
  }
}

// One matrix of rows times one vector of a panel. While a block's sums are scaled, the next block's are on their way
// to memory and those of the one after are being made.
inline void multiply_block_matrices(const CodeProduct& product, const std::byte* const* blocks, int first_row,
                                    int vector, PieceFetcher& ahead) {
  const CodedInputs* left = product.left + first_row;
  alignas(64) int32_t sums[2][matrix_rows * lanes];
  const auto advance_with = [&]<int Turn>(int block) {
    if (block < product.num_blocks) {
      clear_matrix<Turn>();
      load_matrix<4 + Turn>(left->codes + block * block_inputs, sizeof(CodedInputs));
      load_matrix<6 + Turn>(blocks[block] + vector * vector_bytes, panel_step_bytes);
      multiply_matrices<CodedInputs, Turn, 4 + Turn, 6 + Turn>();
      ahead.take_turn();
    }
    if (block > 0 && block <= product.num_blocks) store_matrix<1 - Turn>(sums[1 - Turn], vector_bytes);
  };
  advance_with.template operator()<0>(0);
  advance_with.template operator()<1>(1);

  const CodePanels& panels = product.panels;
  int group_end = panels.group_end(product.first_block) - product.first_block;
  for (int block = 0; block < product.num_blocks; group_end += panels.blocks_per_group()) {
    const int first = block;
    Floats scaled[matrix_rows] = {};
    for (; block < std::min(group_end, product.num_blocks); ++block) {
      block % 2 == 0 ? advance_with.template operator()<0>(block + 2) : advance_with.template operator()<1>(block + 2);
#pragma GCC unroll 16
      for (int row = 0; row < matrix_rows; ++row) {
        const Floats sum = to_floats(load_words(sums[block % 2] + row * lanes));
        scaled[row] = multiply_add(sum, splat(left[row].scales[block]), scaled[row]);
      }
    }
    const GroupHead head = load_head(product.panel + panels.group_offset(product.first_block + first), product.how);
#pragma GCC unroll 16
    for (int row = 0; row < matrix_rows; ++row) {
      add_group(scaled[row], head, vector, left[row].negated_sums[first],
                product.sums + (first_row + row) * sums_stride);
    }
  }
}

// For inputs with a scale for each block. Four-bit codes are first spread over bytes.
inline void multiply_scaled_matrices(const CodeProduct& product, ThreadScratch& scratch) {
  const std::byte* blocks[depth_blocks];
  float* spread = scratch.right;
  for (int block = 0; block < product.num_blocks; ++block) {
    const std::byte* from = product.codes(block);
    blocks[block] = product.how.codes == Codes::int4 ? reinterpret_cast<std::byte*>(spread) : from;
    if (product.how.codes != Codes::int4) continue;
    for (int step = 0; step < block_inputs / 8; ++step, from += panel_step_bytes, spread += 2 * panel_width) {
      for (int i = 0; i < 2; ++i) {
        const Ints codes = load_words(from + i * vector_bytes);
        store(spread + i * lanes, Floats(codes & low_nibbles));
        store(spread + panel_width + i * lanes, Floats(codes >> 4 & low_nibbles));
      }
    }
  }
  PieceFetcher ahead(product.codes(product.num_blocks), product.bytes(),
                     2 * product.num_blocks * ceil_div(product.num_rows, matrix_rows));
  for (int row = 0; row < product.num_rows; row += matrix_rows) {
    for (int vector = 0; vector < 2; ++vector) multiply_block_matrices(product, blocks, row, vector, ahead);
  }
}

inline void sum_integer_matrices(const Linear& op, const LinearTask& task, ThreadScratch& scratch) {
  if (task.rows.count == 1) return sum_in_integers(op, task, scratch);
  const bool are_codes = op.weight.quantization.input == InputCodes::int8;
  const Matrices matrices(are_codes ? task.rows.count : matrix_rows, are_codes ? vector_bytes : block_inputs);
  const CodePanels panels(op.weight, {.lanes = lanes});
  clear_sums(task, round_up(task.rows.count, matrix_rows), scratch);
  for (int panel = 0; panel < task.num_panels; ++panel) {
    for (int input = 0; input < op.weight.num_inputs; input += block_depth) {
      const CodeProduct product = code_product(op, task, panels, panel, input, scratch);
      are_codes ? multiply_code_matrices(product, scratch) : multiply_scaled_matrices(product, scratch);
    }
  }
}

constexpr Method pair_matrices{sum_pair_matrices, round_to_pairs, sizeof(PairedInputs), matrix_block_rows, matrix_rows};
constexpr Method integer_matrices{sum_integer_matrices, round_to_codes, sizeof(CodedInputs), matrix_block_rows,
                                  matrix_rows};

inline void linear_in_matrices(const Context& context, const Linear& op) {
  linear_with(is_plain_bf16(op.weight)    ? pair_matrices
              : takes_integers(op.weight) ? integer_matrices
                                          : in_floats,
              context, op);
}

constexpr Kernels matrix_kernels = [] {
  Kernels kernels = pair_kernels;
  kernels.linear = linear_in_matrices;
  return kernels;
}();

}  // namespace
}  // namespace tessera::cpu
