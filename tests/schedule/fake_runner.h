// A runner with a toy model whose every token depends on all that a real one would read: each slot of each page, each
// copy and each device row.
#pragma once

#include <cmath>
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
    const uint64_t context = context_of(history);
    return context == nan ? non_finite_token : draw(context, sampling, static_cast<int32_t>(history.size()));
  }

  // The log-probability of `token` after `history`, likewise.
  static float logprob(std::span<const int32_t> history, int32_t token) {
    return score(context_of(history), token, 0).logprob;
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
      if (plan.num_top.empty()) continue;
      result.scores.push_back(score(context, result.tokens.back(), plan.num_top.at(result.scores.size())));
    }
    const PromptScoring& scoring = plan.prompt_scoring;
    auto slice = plan.slices.begin();
    for (size_t i = 0; i < scoring.from.size(); ++i) {
      while (scoring.from[i] >= slice->first_token + slice->num_tokens) ++slice;
      const uint64_t context = read(plan, *slice, slice->position + scoring.from[i] - slice->first_token + 1);
      result.prompt_scores.push_back(score(context, scoring.tokens.at(i), scoring.num_top.at(i)));
    }
    return result;
  }

 private:
  static constexpr uint64_t nan = 0;
  static constexpr uint64_t start = 1;

  static uint64_t mix(uint64_t context, uint64_t value) { return scramble(scramble(context) + value); }

  static uint64_t context_of(std::span<const int32_t> history) {
    uint64_t context = start;
    for (const int32_t token : history) {
      if (token == poison_token) return nan;
      context = mix(context, mix(context, token));
    }
    return context;
  }

  static TokenScores score(uint64_t context, int32_t token, int32_t num_top) {
    return {.logprob = context == nan ? NAN : -static_cast<float>(mix(context, token) >> 40), .num_top = num_top};
  }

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
