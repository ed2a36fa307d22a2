// A runner with a toy model whose every token depends on all that a real one would read: each slot of each page, each
// copy and each device row.
#pragma once

#include <span>
#include <vector>

#include "base/random.h"
#include "schedule/scheduler.h"

namespace tessera {

class FakeRunner {
 public:
  static constexpr int32_t vocab_size = 24;
  // Never sampled. It turns its whole slice's slots to NaN, as a masked zero times a NaN does on a real device.
  static constexpr int32_t poison_token = vocab_size;

  explicit FakeRunner(const SchedulerOptions& options)
      : page_size_(options.page_size),
        pages_(options.num_pages, std::vector<uint64_t>(options.page_size, nan)),
        rows_(options.limits.max_slices) {}

  // The token that follows `history` when nothing else is running.
  static int32_t next_token(std::span<const int32_t> history, const SampleRow& sampling) {
    uint64_t context = start;
    for (const int32_t token : history) {
      if (token == poison_token) return non_finite_token;
      context = mix(context, mix(context, token));
    }
    return draw(context, sampling, static_cast<int32_t>(history.size()));
  }

  StepResult run(StepPlan plan) {
    for (const PageCopy& copy : plan.copies) pages_.at(copy.to) = pages_.at(copy.from);
    for (Slice& slice : plan.slices) {
      if (plan.tokens.at(slice.first_token) == pending_token) {
        plan.tokens[slice.first_token] = rows_.at(slice.row).token;
        slice.position = rows_.at(slice.row).position;
      }
      write(plan, slice);
    }
    // Every slice writes before any is read, so two that share a slot spoil each other.
    StepResult result;
    for (const SampleRow& sampling : plan.samples) {
      const Slice& slice = plan.slices.at(sampling.slice);
      const int32_t end = slice.position + slice.num_tokens;
      const uint64_t context = read(plan, slice, end);
      result.tokens.push_back(context == nan ? non_finite_token : draw(context, sampling, end));
      rows_.at(slice.row) = {context == nan ? 0 : result.tokens.back(), end};
    }
    return result;
  }

 private:
  static constexpr uint64_t nan = 0;
  static constexpr uint64_t start = 1;

  static uint64_t mix(uint64_t context, uint64_t value) { return scramble(scramble(context) + value); }

  static int32_t draw(uint64_t context, const SampleRow& sampling, int32_t position) {
    return static_cast<int32_t>(mix(context, random_bits(sampling.seed, sampling.choice, position)) % vocab_size);
  }

  uint64_t& slot(const StepPlan& plan, const Slice& slice, int32_t position) {
    return pages_.at(plan.pages.at(slice.first_page + position / page_size_)).at(position % page_size_);
  }

  uint64_t read(const StepPlan& plan, const Slice& slice, int32_t end) {
    uint64_t context = start;
    for (int32_t position = 0; position < end; ++position) {
      const uint64_t value = slot(plan, slice, position);
      if (value == nan) return nan;
      context = mix(context, value);
    }
    return context;
  }

  void write(const StepPlan& plan, const Slice& slice) {
    uint64_t context = read(plan, slice, slice.position);
    bool poisoned = context == nan;
    for (int32_t i = 0; i < slice.num_tokens; ++i) poisoned |= plan.tokens.at(slice.first_token + i) == poison_token;
    for (int32_t i = 0; i < slice.num_tokens; ++i) {
      const uint64_t value = mix(context, plan.tokens[slice.first_token + i]);
      slot(plan, slice, slice.position + i) = poisoned ? nan : value;
      context = mix(context, value);
    }
  }

  int32_t page_size_;
  std::vector<std::vector<uint64_t>> pages_;
  std::vector<RowState> rows_;
};

}  // namespace tessera
