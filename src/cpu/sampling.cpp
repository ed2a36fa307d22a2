// Edits, ranks and scores logits. Drawing a token, which is worth vectors, is in kernels/sample.h.
#include "cpu/sampling.h"

#include <span>

namespace tessera::cpu {
namespace {

void score_row(const Score& op, int64_t row) {
  const std::span<const float> logits(row_of(op.logits, row), op.logits.num_columns);
  TokenScores& out = op.out[row];
  out.num_top = 0;
  if (op.tokens[row] < 0 || !std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    out.logprob = std::numeric_limits<float>::quiet_NaN();
    return;
  }
  const float highest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  const double log_total = std::log(total);
  const auto logprob_of = [&](int32_t id) { return static_cast<float>(double{logits[id]} - highest - log_total); };
  out.logprob = logprob_of(op.tokens[row]);

  // An insertion sort, in which the last of a full list drops out.
  const int32_t num_top = op.num_top[row];
  for (int32_t id = 0; id < op.num_candidates; ++id) {
    int32_t place = out.num_top;
    for (; place > 0 && logits[id] > logits[out.top[place - 1].token]; --place) {
      if (place < num_top) out.top[place] = out.top[place - 1];
    }
    if (place == num_top) continue;
    out.top[place] = {id, logprob_of(id)};
    out.num_top = std::min(out.num_top + 1, num_top);
  }
}

}  // namespace

void SamplingBackend::add_to_logits(const AddToLogits& op) {
  for (const LogitDelta& delta : std::span(op.deltas, op.num_deltas)) {
    row_of(op.logits, delta.row)[delta.token] += delta.amount;
  }
}

void SamplingBackend::mask_logits(const MaskLogits& op) {
  const int32_t count = op.logits.num_columns;
  for_each_row(pool(), op.num_masks, count, [&](int64_t index) {
    const uint32_t* mask = op.masks + index * ceil_div(count, 32);
    float* logits = row_of(op.logits, op.rows[index]);
    for (int32_t id = 0; id < count; ++id) {
      if ((mask[id / 32] >> id % 32 & 1) == 0 && std::isfinite(logits[id])) logits[id] = banned_logit;
    }
  });
}

void SamplingBackend::score(const Score& op) {
  for_each_row(pool(), op.logits.num_rows, int64_t{10} * op.logits.num_columns, [&](int64_t row) {
    if (op.num_top[row] != unscored) score_row(op, row);
  });
}

void SamplingBackend::sample(const Sample& op) { kernels().sample({.pool = &pool()}, op); }

}  // namespace tessera::cpu
