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

class Panels {
 public:
  Panels(const Weight& weight, int lanes) : weight_(weight), lanes_(lanes) {}

  // Columns of `linear`'s result, in all and from one panel.
  int num_results() const { return weight_.gated ? weight_.num_outputs / 2 : weight_.num_outputs; }
  int results_per_panel() const { return weight_.gated ? lanes_ : 2 * lanes_; }

  // Panels of one expert, and of all.
  int count() const { return ceil_div(num_results(), results_per_panel()); }
  int64_t total() const { return int64_t{weight_.num_experts} * count(); }

  struct Place {
    int64_t panel = 0;
    int vector = 0;
    int lane = 0;
  };
  Place place(int32_t row) const;

  int64_t panel_elements() const { return int64_t{2} * lanes_ * weight_.num_inputs; }
  int64_t bytes() const { return total() * panel_elements() * size_of(weight_.dtype); }

  void pack_rows(ThreadPool& pool, int32_t first_row, const HostRows& rows) const;
  void randomize(ThreadPool& pool, uint64_t seed, float deviation) const;
  // out[0, num_inputs) += scale * the row.
  void add_row(int32_t row, float scale, float* out) const;

 private:
  std::byte* element(int32_t row, int32_t column) const;
  void write(int32_t row, int32_t column, const void* values, DType dtype, int count) const;

  Weight weight_;
  int lanes_;
};

// Widens `count` elements that lie `stride` elements apart, at any alignment.
void read_strided(const void* from, int64_t stride, DType dtype, int count, float* to);

}  // namespace tessera::cpu
