// How the CPU stores a weight: as panels of [num_inputs][two vectors of outputs], so that a kernel reads each panel
// front to back. A gated weight's panel has gates in its first vector, and what they multiply in its second.
// Experts follow one another. Quantized weights fill their panels as code_panels.h says.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/workspace.h"
#include "cpu/thread_pool.h"
#include "ops/backend.h"

namespace tessera::cpu {

// The panels that an instruction path wants, and its kernels for the rows that fill them.
struct Packing {
  int lanes = 0;
  // In bf16, a lane holds two inputs of one output. Otherwise it holds one input of an output of each vector, and one
  // load, a shift and a mask widen both.
  bool pairs_inputs = false;

  void (*widen_row)(const void* from, DType dtype, int count, float* to) = nullptr;
  void (*narrow_row)(const float* from, int count, DType dtype, void* to) = nullptr;
  void (*random_row)(uint64_t seed, int32_t row, int32_t column, int count, float deviation, float* to) = nullptr;
  // To what HostCodes describes.
  void (*round_row)(const Quantization& how, const float* values, int count, uint8_t* codes, float* scales,
                    int8_t* zero_points) = nullptr;

  // Widens `count` elements of a row, from `column` on.
  void read(const HostRows& rows, int32_t row, int32_t column, int count, float* to) const;
};

class Panels {
 public:
  Panels(const Weight& weight, const Packing& packing)
      : weight_(weight), packing_(packing), lane_inputs_(packing.pairs_inputs && weight.dtype == DType::bf16 ? 2 : 1) {}

  // Columns of `linear`'s result, in all and from one panel.
  int num_results() const { return weight_.gated ? weight_.num_outputs / 2 : weight_.num_outputs; }
  int results_per_panel() const { return weight_.gated ? packing_.lanes : 2 * packing_.lanes; }

  // Panels of one expert, and of all.
  int count() const { return ceil_div(num_results(), results_per_panel()); }
  int64_t total() const { return int64_t{weight_.num_experts} * count(); }

  struct Place {
    int64_t panel = 0;
    int vector = 0;
    int lane = 0;
  };
  Place place(int32_t row) const;

  int64_t panel_elements() const { return int64_t{2} * packing_.lanes * round_up(weight_.num_inputs, lane_inputs_); }
  int64_t bytes() const { return total() * panel_elements() * size_of(weight_.dtype); }

  void pack_rows(ThreadPool& pool, int32_t first_row, const HostRows& rows) const;
  void randomize(ThreadPool& pool, uint64_t seed, float deviation) const;
  // out[0, num_inputs) += scale * the row.
  void add_row(int32_t row, float scale, float* out) const;

 private:
  // These take a piece of a row that starts at an even column.
  std::byte* element(int32_t row, int32_t column) const;
  void write(int32_t row, int32_t column, const std::byte* elements, int count) const;
  void write_rounded(int32_t row, int32_t column, const float* values, int count) const;

  Weight weight_;
  Packing packing_;
  int lane_inputs_;
};

}  // namespace tessera::cpu
