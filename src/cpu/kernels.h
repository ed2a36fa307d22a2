// The kernels of one instruction path, and the memory they work in.
//
// A path's source defines a vector layer and includes kernels/all.h, between TESSERA_BEGIN_TARGET and
// TESSERA_END_TARGET. All of that has internal linkage. Everything else that kernels use is included here, before the
// target widens, so the linker can never pick a shared inline function that needs instructions the processor lacks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "base/random.h"
#include "cpu/code_panels.h"
#include "cpu/thread_pool.h"
#include "cpu/weights.h"
#include "ops/operations.h"
#include "ops/sampling.h"

#define TESSERA_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TESSERA_BEGIN_TARGET(features) \
  TESSERA_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TESSERA_END_TARGET TESSERA_PRAGMA(clang attribute pop)
#else
#define TESSERA_BEGIN_TARGET(features) TESSERA_PRAGMA(GCC push_options) TESSERA_PRAGMA(GCC target(features))
#define TESSERA_END_TARGET TESSERA_PRAGMA(GCC pop_options)
#endif

namespace tessera::cpu {

struct Bf16 {
  uint16_t bits;
};

// In a weight's panel, where the two vectors alternate.
struct PairedBf16 {
  uint16_t bits;
};

// In a weight's panel, on a path that multiplies two inputs at a time.
struct Bf16Pair {
  uint32_t bits;
};

struct Fp8 {
  uint8_t bits;
};

struct Fp16 {
  uint16_t bits;
};

// A task multiplies at most [block_rows, block_depth] by [block_depth, block_columns] at a time. The left operand
// stays in the second-level cache.
inline constexpr int block_rows = 72;
inline constexpr int matrix_block_rows = 128;  // with AMX, which would otherwise wait for the weights
inline constexpr int block_depth = 768;
inline constexpr int block_columns = 512;
// Constants, so that one register addresses every row; odd numbers of cache lines, so that rows share no cache set.
inline constexpr int left_stride = block_depth + 16;
inline constexpr int sums_stride = block_columns + 16;

inline constexpr int max_head_size = block_columns;
inline constexpr int block_keys = 64;
// Attention weighs each segment of keys by itself, so that several threads can share one query.
inline constexpr int segment_keys = 4 * block_keys;
inline constexpr int max_partial_floats = 1 << 20;

struct alignas(128) ThreadScratch {
  float left[block_rows * left_stride];
  float sums[matrix_block_rows * sums_stride];
  float right[max_head_size * block_keys];  // widened keys or values, or a piece of a panel in another form
};

inline constexpr int depth_blocks = block_depth / block_inputs;

// A piece of a row, block_depth inputs long, as an integer product takes it: input = signed code * its block's scale.
struct alignas(64) CodedInputs {
  uint8_t codes[block_depth];
  float scales[depth_blocks];
  // For a zero point to multiply. Each is of the inputs that share a group of the weight, at the first of their blocks.
  float negated_sums[depth_blocks];
};

// The same in bf16. It too is an odd number of cache lines.
struct alignas(64) PairedInputs {
  Bf16Pair pairs[block_depth / 2 + 16];
};

// Rows are rounded as many at a time as have this many pieces, which is therefore a bound on one row.
inline constexpr int max_rounded_pieces = 4096;
inline constexpr int matrix_rows = 16;  // AMX reads whole matrices, even past the last row
inline constexpr int rounded_bytes = (max_rounded_pieces + matrix_rows) * sizeof(PairedInputs);

struct Context {
  ThreadPool* pool = nullptr;
  ThreadScratch* scratch = nullptr;  // [thread]
  int32_t* first_tiles = nullptr;    // [max_slices + 1], for attention
  std::byte* rounded = nullptr;      // [num_inputs / block_depth][rows] of CodedInputs or PairedInputs
  float* partials = nullptr;         // [max_partial_floats], for attention
  // Whether a lone row's integer product takes one panel at a time, which is up to a tenth faster on Zen 4.
  bool reads_one_stream = false;
};

struct Kernels {
  Packing packing;
  void (*add_norm)(const Context&, const AddNorm&) = nullptr;
  void (*linear)(const Context&, const Linear&) = nullptr;
  void (*rope_store)(const Context&, const RopeStore&) = nullptr;
  void (*attention)(const Context&, const Attention&) = nullptr;
  void (*sample)(const Context&, const Sample&) = nullptr;
  void (*adapt)(const Context&, const Adapt&) = nullptr;
  void (*quantize)(const Context&, const Matrix& plain, const QuantizedRows& to) = nullptr;
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_bw_kernels;
extern const Kernels avx512_kernels;
extern const Kernels avx512_bf16_kernels;
extern const Kernels amx_kernels;

inline float* row_of(const Matrix& matrix, int64_t row) { return static_cast<float*>(matrix.row(row)); }

// Calls `visit(row)` for each row, on several threads if the rows hold enough work. A cost of 1 is about a cycle.
template <class Visit>
void for_each_row(ThreadPool& pool, int32_t num_rows, int64_t row_cost, const Visit& visit) {
  const int64_t rows_per_task = ceil_div<int64_t>(8192, std::max<int64_t>(row_cost, 1));
  pool.run(ceil_div<int64_t>(num_rows, rows_per_task), [&](int64_t task, int) {
    const int64_t end = std::min<int64_t>((task + 1) * rows_per_task, num_rows);
    for (int64_t row = task * rows_per_task; row < end; ++row) visit(row);
  });
}

}  // namespace tessera::cpu
