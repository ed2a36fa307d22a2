// `sample`. Boundaries are found by radix selection, with no sort, and probabilities are summed as integers, so that
// every pass over a row agrees exactly with every other.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

class Sampler {
 public:
  Sampler(const float* logits, int count, const SampleRow& options)
      : logits_(logits), count_(count), options_(options) {}

  int32_t choose(int32_t position) {
    Floats highest = splat(-infinity);
    Floats spoiled{};  // x * 0 is NaN unless x is finite
    for (int i = 0; i < count_; i += lanes) {
      const Floats logits = load(logits_ + i, count_ - i);
      highest = larger(highest, first_lanes(count_ - i) ? logits : highest);
      spoiled += logits * 0.f;
    }
    if (std::isnan(sum_of(spoiled))) return non_finite_token;
    highest_ = largest_of(highest);
    if (options_.temperature == 0) return first_past<false>(rank_of(splat(highest_))[0], 0);

    int32_t lowest = lowest_rank;
    if (options_.top_k > 0 && options_.top_k < count_) lowest = boundary<false>(lowest, options_.top_k);
    if (options_.top_p < 1) lowest = boundary<true>(lowest, std::ceil(options_.top_p * total_weight(lowest)));
    return first_past<true>(lowest, random_unit(options_.seed, options_.choice, position) * total_weight(lowest));
  }

 private:
  static constexpr int32_t lowest_rank = std::numeric_limits<int32_t>::min();
  static constexpr int32_t highest_rank = std::numeric_limits<int32_t>::max();

  // Integers in the order of the logits. Adding zero makes the two zeros one.
  static Ints rank_of(Floats logits) {
    const auto bits = Ints(logits + 0.f);
    return bits ^ ((bits >> 31) & highest_rank);
  }

  // Calls `visit(id, rank, amount)` in order of id for the logits with ranks from `low` to `high`, until it returns
  // false. The amount is 1, or if weighted the probability relative to the highest logit's 2^38.
  template <bool Weighted, class Visit>
  void scan(int32_t low, int32_t high, const Visit& visit) const {
    for (int i = 0; i < count_; i += lanes) {
      const Floats logits = load(logits_ + i, count_ - i);
      const Ints ranks = rank_of(logits);
      uint32_t chosen = lane_bits(ranks >= low) & lane_bits(ranks <= high) & lane_bits(first_lanes(count_ - i));
      if (chosen == 0) continue;
      const Floats amounts = Weighted ? exponential((logits - highest_) / options_.temperature) * 0x1p38f : splat(1);
      for (; chosen != 0; chosen &= chosen - 1) {
        const int lane = __builtin_ctz(chosen);
        if (!visit(i + lane, ranks[lane], static_cast<int64_t>(amounts[lane]))) return;
      }
    }
  }

  double total_weight(int32_t lowest) const {
    int64_t total = 0;
    scan<true>(lowest, highest_rank, [&](int, int32_t, int64_t amount) {
      total += amount;
      return true;
    });
    return static_cast<double>(total);
  }

  // The first id at which the running amount exceeds `target`.
  template <bool Weighted>
  int32_t first_past(int32_t lowest, int64_t target) const {
    int32_t token = 0;
    scan<Weighted>(lowest, highest_rank, [&](int id, int32_t, int64_t amount) {
      token = id;
      target -= amount;
      return target >= 0;
    });
    return token;
  }

  // The highest rank at and above which the amounts reach `target`. Each pass settles 11 more of its bits.
  template <bool Weighted>
  int32_t boundary(int32_t lowest, int64_t target) const {
    constexpr int num_bins = 2048;
    target = std::max<int64_t>(target, 1);
    int64_t low = lowest_rank;
    int64_t high = highest_rank;
    for (const int shift : {21, 10, 0}) {
      int64_t bins[num_bins] = {};
      scan<Weighted>(std::max<int64_t>(low, lowest), high, [&](int, int32_t rank, int64_t amount) {
        bins[(rank - low) >> shift] += amount;
        return true;
      });
      int64_t bin = num_bins - 1;
      for (; bin > 0 && bins[bin] < target; --bin) target -= bins[bin];
      low += bin << shift;
      high = low + (int64_t{1} << shift) - 1;
    }
    return static_cast<int32_t>(low);
  }

  const float* logits_;
  int count_;
  SampleRow options_;
  float highest_ = 0;
};

inline void sample(const Context& context, const Sample& op) {
  context.pool->run(op.batch.num_samples, [&](int64_t index, int) {
    const SampleRow& options = op.batch.samples[index];
    if (options.slice < 0) return;
    const Slice& slice = op.batch.slices[options.slice];
    const int32_t position = slice.position + slice.num_tokens;
    const int32_t token = Sampler(row_of(op.logits, index), op.logits.num_columns, options).choose(position);
    op.out[index] = token;
    op.batch.rows[slice.row] = {token == non_finite_token ? 0 : token, position};
  });
}

}  // namespace
}  // namespace tessera::cpu
