// `sample`. Boundaries are found by radix selection, with no sort, and probabilities are summed as integers, so that
// every pass over a row agrees exactly with every other.
#pragma once

#include "cpu/kernels/vector.h"

namespace tessera::cpu {
namespace {

// What a row's options leave of its logits.
class Distribution {
 public:
  Distribution(const float* logits, int count, const SampleRow& options)
      : logits_(logits), count_(count), temperature_(options.temperature) {
    Floats highest = splat(-infinity);
    Floats spoiled{};  // x * 0 is NaN unless x is finite
    for (int i = 0; i < count_; i += lanes) {
      const Floats some = load(logits_ + i, count_ - i);
      highest = larger(highest, first_lanes(count_ - i) ? some : highest);
      spoiled += some * 0.f;
    }
    is_finite_ = !std::isnan(sum_of(spoiled));
    highest_ = largest_of(highest);
    if (!is_finite_ || temperature_ == 0) return;

    if (options.top_k > 0 && options.top_k < count_) lowest_ = boundary<false>(options.top_k);
    if (options.top_p < 1) lowest_ = boundary<true>(std::ceil(options.top_p * total_weight()));
    if (options.min_p > 0) {
      lowest_ = std::max(lowest_, rank_of(splat(highest_ + temperature_ * std::log(options.min_p)))[0]);
    }
  }

  bool is_finite() const { return is_finite_; }
  int32_t likeliest() const { return first_past<false>(rank_of(splat(highest_))[0], 0); }
  int32_t draw(float unit) const { return first_past<true>(lowest_, unit * total_weight()); }

  // The draft or its replacement; -1 if the guess says nothing about them.
  int32_t judge(const Distribution& guess, const SampleRow& options, int32_t position) const {
    const double scale = total_weight() / guess.total_weight();
    const double own = weights(options.draft)[0], guessed = guess.weights(options.draft)[0] * scale;
    if (guessed == 0) return -1;
    if (own > 0 && own >= guessed * acceptance_unit(options, position)) return options.draft;

    // Stops at the id where the running excess over the guess passes the target.
    int32_t token = -1;
    const auto add_up = [&](int64_t target) {
      int64_t sum = 0;
      for (int i = 0; i < count_; i += lanes) {
        const Floats mine = weights(i), theirs = guess.weights(i);
        for (int lane = 0; lane < std::min(lanes, count_ - i); ++lane) {
          sum += static_cast<int64_t>(std::ceil(std::max(mine[lane] - theirs[lane] * scale, 0.0)));
          if (sum <= target) continue;
          token = i + lane;
          return sum;
        }
      }
      return sum;
    };
    add_up(static_cast<double>(add_up(std::numeric_limits<int64_t>::max())) * replacement_unit(options, position));
    return token;
  }

 private:
  static constexpr int32_t lowest_rank = std::numeric_limits<int32_t>::min();
  static constexpr int32_t highest_rank = std::numeric_limits<int32_t>::max();

  // Integers in the order of the logits. Adding zero makes the two zeros one.
  static Ints rank_of(Floats logits) {
    const auto bits = Ints(logits + 0.f);
    return bits ^ ((bits >> 31) & highest_rank);
  }

  // Probabilities, relative to the highest logit's 2^38.
  Floats weigh(Floats logits) const { return exponential((logits - highest_) / temperature_) * 0x1p38f; }

  // Those of the ids from `first` on; 0 if dropped, or too small for `scan` to count.
  Floats weights(int first) const {
    const Floats logits = load(logits_ + first, count_ - first);
    const Floats all = weigh(logits);
    return (rank_of(logits) >= lowest_) & (all >= 1.f) ? all : Floats{};
  }

  // Calls `visit(id, rank, amount)` in order of id for the logits with ranks from `low` to `high`, until it returns
  // false. The amount is 1, or the weight.
  template <bool Weighted, class Visit>
  void scan(int32_t low, int32_t high, const Visit& visit) const {
    for (int i = 0; i < count_; i += lanes) {
      const Floats logits = load(logits_ + i, count_ - i);
      const Ints ranks = rank_of(logits);
      uint32_t chosen = lane_bits(ranks >= low) & lane_bits(ranks <= high) & lane_bits(first_lanes(count_ - i));
      if (chosen == 0) continue;
      const Floats amounts = Weighted ? weigh(logits) : splat(1);
      for (; chosen != 0; chosen &= chosen - 1) {
        const int lane = __builtin_ctz(chosen);
        if (!visit(i + lane, ranks[lane], static_cast<int64_t>(amounts[lane]))) return;
      }
    }
  }

  double total_weight() const {
    int64_t total = 0;
    scan<true>(lowest_, highest_rank, [&](int, int32_t, int64_t amount) {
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
  int32_t boundary(int64_t target) const {
    constexpr int num_bins = 2048;
    target = std::max<int64_t>(target, 1);
    int64_t low = lowest_rank;
    int64_t high = highest_rank;
    for (const int shift : {21, 10, 0}) {
      int64_t bins[num_bins] = {};
      scan<Weighted>(std::max<int64_t>(low, lowest_), high, [&](int, int32_t rank, int64_t amount) {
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
  float temperature_;
  bool is_finite_ = false;
  float highest_ = 0;
  int32_t lowest_ = lowest_rank;  // logits of lower rank are dropped
};

inline int32_t choose_token(const Sample& op, int64_t row, int32_t position) {
  const SampleRow& options = op.batch.samples[row];
  const Distribution own(row_of(op.logits, row), op.logits.num_columns, options);
  if (!own.is_finite()) return non_finite_token;
  if (options.temperature == 0) return own.likeliest();
  if (options.draft >= 0 && options.draft < op.logits.num_columns) {
    const Distribution guess(row_of(op.draft_logits, options.draft_row), op.logits.num_columns, options);
    if (const int32_t token = own.judge(guess, options, position); token >= 0) return token;
  }
  return own.draw(random_unit(options.seed, options.choice, position));
}

inline void sample(const Context& context, const Sample& op) {
  context.pool->run(op.batch.num_samples, [&](int64_t index, int) {
    const SampleRow& options = op.batch.samples[index];
    if (options.slice < 0) return;
    const Slice& slice = op.batch.slices[options.slice];
    const int32_t position = slice.position + slice.num_tokens - options.back;
    const int32_t token = choose_token(op, index, position);
    op.out[index] = token;
    if (options.back == 0) op.batch.rows[slice.row] = {token == non_finite_token ? 0 : token, position};
  });
}

}  // namespace
}  // namespace tessera::cpu
