// What a query makes of each segment of keys, and how those results become one.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

// A key's weight is exp(score - highest). It goes with the sums of weights times values.
struct Weighing {
  float highest = -infinity;
  float total = 0;  // of the weights
};

// Takes a query's segments in order, and leaves its result in `out`.
class Merger {
 public:
  void start(float* out, int size) {
    out_ = out;
    size_ = size;
    std::fill_n(out, size, 0.f);
  }

  void add(Weighing segment, const float* sums) {
    const float highest = std::max(merged_.highest, segment.highest);
    const Floats earlier = exponential(splat(merged_.highest - highest));
    const Floats later = exponential(splat(segment.highest - highest));
    merged_ = {highest, merged_.total * earlier[0] + segment.total * later[0]};
    for (int i = 0; i < size_; i += lanes) {
      const int count = size_ - i;
      store(out_ + i, multiply_add(load(out_ + i, count), earlier, load(sums + i, count) * later), count);
    }
  }

  void finish() const {
    for (int i = 0; i < size_; i += lanes) store(out_ + i, load(out_ + i, size_ - i) / merged_.total, size_ - i);
  }

 private:
  float* out_ = nullptr;
  int size_ = 0;
  Weighing merged_;
};

// Segments that wait to be merged: [token][query head][segment][the sums, then the Weighing].
struct Partials {
  float* data = nullptr;
  Heads heads;
  int num_segments = 0;

  int64_t offset(int64_t token, int head, int segment) const {
    return ((token * heads.num_query + head) * num_segments + segment) * (heads.size + 2);
  }

  bool fit(int num_tokens) const { return offset(num_tokens, 0, 0) <= max_partial_floats; }

  void write(int token, int head, int segment, Weighing weighing, const float* sums) const {
    float* end = std::copy_n(sums, heads.size, data + offset(token, head, segment));
    end[0] = weighing.highest;
    end[1] = weighing.total;
  }

  void add_to(Merger& merger, int token, int head, int segment) const {
    const float* sums = data + offset(token, head, segment);
    merger.add({sums[heads.size], sums[heads.size + 1]}, sums);
  }
};

}  // namespace
}  // namespace tessera::cpu
