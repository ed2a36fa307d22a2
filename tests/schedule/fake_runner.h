// A runner with a toy model whose every token depends on all that a real one would read: each slot of each group's
// window, each copy, each device row, and the slice's adapter and positions.
#pragma once

#include <algorithm>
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

  // Windows must be 2 or more.
  explicit FakeRunner(const SchedulerOptions& options)
      : layout_(options.layout),
        pages_(options.num_pages, std::vector<Slot>(layout_.page_size)),
        rows_(options.limits.max_slices) {}

  // The token that follows `history` when nothing else is running. Of `kind`, only what picks the model counts.
  static int32_t next_token(std::span<const int32_t> history, const SampleRow& sampling, const Slice& kind = {}) {
    const uint64_t context = context_of(history, kind);
    return context == nan ? non_finite_token : draw(context, sampling, static_cast<int32_t>(history.size()));
  }

  // The log-probability of `token` after `history`, likewise. It is also the one logit of a row, for token 0.
  static float logprob(std::span<const int32_t> history, int32_t token, const Slice& kind = {}) {
    return score(context_of(history, kind), token, 0).logprob;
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
    for (int32_t row = 0; row < std::ssize(plan.samples); ++row) sample(plan, row, result);
    const PromptScoring& scoring = plan.prompt_scoring;
    auto slice = plan.slices.begin();
    for (int32_t i = 0; i < std::ssize(scoring.from); ++i) {
      while (scoring.from[i] >= slice->first_token + slice->num_tokens) ++slice;
      const uint64_t context = read(plan, *slice, slice->position + scoring.from[i] - slice->first_token + 1);
      result.prompt_scores.push_back(score(context, scoring.tokens.at(i), scoring.num_top.at(i)));
      if (std::ranges::binary_search(scoring.wanted_logits, i)) result.prompt_logits.push_back(logits(context));
    }
    return result;
  }

 private:
  static constexpr uint64_t nan = 0;
  static constexpr uint64_t garbage = 1;

  // A link in the chain of a sequence's contexts.
  struct Slot {
    uint64_t before = nan;
    uint64_t after = nan;
    uint64_t layers = 0;  // which model and group wrote it
  };

  static uint64_t mix(uint64_t context, uint64_t value) { return scramble(scramble(context) + value); }
  static uint64_t start_of(const Slice& kind) { return mix(kind.adapter, 2 * kind.prefix_keys + kind.long_context); }

  static uint64_t context_of(std::span<const int32_t> history, const Slice& kind) {
    uint64_t context = start_of(kind);
    for (const int32_t token : history) {
      if (token == poison_token) return nan;
      context = mix(context, token);
    }
    return context;
  }

  static TokenScores score(uint64_t context, int32_t token, int32_t num_top) {
    return {.logprob = context == nan ? NAN : -static_cast<float>(mix(context, token) >> 40), .num_top = num_top};
  }

  static std::vector<float> logits(uint64_t context) { return {score(context, 0, 0).logprob}; }

  static int32_t draw(uint64_t context, const SampleRow& sampling, int32_t position) {
    return static_cast<int32_t>(mix(context, random_bits(sampling.seed, sampling.choice, position)) % vocab_size);
  }

  // A beam's candidate i is token i.
  void sample(const StepPlan& plan, int32_t row, StepResult& result) {
    const SampleRow& sampling = plan.samples[row];
    const Slice& slice = plan.slices.at(sampling.slice);
    const int32_t end = slice.position + slice.num_tokens - sampling.back;
    const uint64_t context = read(plan, slice, end);
    const int32_t token = result.tokens.emplace_back(context == nan ? non_finite_token : draw(context, sampling, end));
    if (sampling.back == 0) rows_.at(slice.row) = {std::max(token, 0), end};
    if (!plan.num_top.empty()) result.scores.push_back(score(context, token, plan.num_top.at(row)));
    if (std::ranges::binary_search(plan.wanted_logits, row)) result.logits.push_back(logits(context));
    if (plan.candidate_offsets.empty()) return;
    for (int32_t i = 0; i < plan.candidate_offsets.at(row + 1) - plan.candidate_offsets[row]; ++i) {
      result.candidates.push_back({i, score(context, i, 0).logprob});
    }
  }

  Slot& slot(const StepPlan& plan, const Slice& slice, int32_t group, int32_t position) {
    const int32_t index = slice.first_page + position / layout_.page_size * layout_.num_groups() + group;
    return pages_.at(plan.pages.at(index)).at(position % layout_.page_size);
  }

  // The context after `end` tokens, if every group holds an unbroken chain to it over all that the query sees.
  uint64_t read(const StepPlan& plan, const Slice& slice, int32_t end, int32_t query) {
    if (end == 0) return start_of(slice);
    const uint64_t last = slot(plan, slice, 0, end - 1).after;
    for (int32_t group = 0; group < layout_.num_groups(); ++group) {
      const int32_t window = layout_.windows[group];
      const int32_t first = window == 0 ? 0 : std::max(0, query - window + 1);
      const uint64_t layers = start_of(slice) + group;
      uint64_t context = last;
      for (int32_t position = end - 1; position >= first; --position) {
        const Slot& link = slot(plan, slice, group, position);
        if (link.after == nan) return nan;
        if (link.after != context || link.layers != layers) return garbage;
        context = link.before;
      }
      if (first == 0 && context != start_of(slice)) return garbage;
    }
    return last;
  }

  uint64_t read(const StepPlan& plan, const Slice& slice, int32_t end) { return read(plan, slice, end, end - 1); }

  void write(const StepPlan& plan, const Slice& slice) {
    uint64_t context = read(plan, slice, slice.position, slice.position);
    bool poisoned = context == nan;
    for (int32_t i = 0; i < slice.num_tokens; ++i) poisoned |= plan.tokens.at(slice.first_token + i) == poison_token;
    for (int32_t i = 0; i < slice.num_tokens; ++i) {
      const uint64_t after = poisoned ? nan : mix(context, plan.tokens[slice.first_token + i]);
      for (int32_t group = 0; group < layout_.num_groups(); ++group) {
        slot(plan, slice, group, slice.position + i) = {context, after, start_of(slice) + group};
      }
      context = after;
    }
  }

  PageLayout layout_;
  std::vector<std::vector<Slot>> pages_;
  std::vector<RowState> rows_;
};

}  // namespace tessera
