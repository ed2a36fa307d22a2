#include "cpu/experts.h"

#include <numeric>
#include <span>

#include "cpu/kernels.h"

namespace tessera::cpu {
namespace {

// Puts the token's experts where its rows will go.
void choose_experts(const Route& op, int64_t token) {
  const Routing& routing = op.routing;
  const std::span chosen(routing.rows + token * routing.num_chosen, routing.num_chosen);
  const std::span shares(routing.shares + token * routing.num_chosen, routing.num_chosen);
  std::ranges::fill(chosen, -1);
  std::ranges::fill(shares, 0.f);
  if (op.batch.token_slices[token] < 0) return;
  const std::span<const float> logits(row_of(op.logits, token), routing.num_experts);
  for (int32_t& place : chosen) {
    int32_t best = -1;
    for (int32_t expert = 0; expert < routing.num_experts; ++expert) {
      if ((best < 0 || logits[expert] > logits[best]) && std::ranges::count(chosen, expert) == 0) best = expert;
    }
    place = best;
  }
  const float highest = logits[chosen[0]];
  float total = 0;
  if (op.renormalize) {
    for (const int32_t expert : chosen) total += std::exp(logits[expert] - highest);
  } else {
    for (const float logit : logits) total += std::exp(logit - highest);
  }
  for (size_t i = 0; i < chosen.size(); ++i) shares[i] = std::exp(logits[chosen[i]] - highest) / total;
}

// A counting sort that replaces each chosen expert by a row. Each offset falls from its expert's end to its start.
void assign_rows(const Routing& routing, int32_t num_tokens) {
  const std::span offsets(routing.offsets, routing.num_experts + 1);
  const std::span choices(routing.rows, int64_t{num_tokens} * routing.num_chosen);
  std::ranges::fill(offsets, 0);
  for (const int32_t expert : choices) {
    if (expert >= 0) ++offsets[expert];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice) {
    if (*choice >= 0) *choice = --offsets[*choice];
  }
}

}  // namespace

void route(ThreadPool& pool, const Route& op) {
  const Routing& routing = op.routing;
  const int32_t num_tokens = op.batch.num_tokens;
  for_each_row(pool, num_tokens, 20 * routing.num_experts, [&](int64_t token) { choose_experts(op, token); });
  assign_rows(routing, num_tokens);
  for_each_row(pool, num_tokens * routing.num_chosen, op.in.num_columns / 4, [&](int64_t choice) {
    if (routing.rows[choice] < 0) return;
    std::copy_n(row_of(op.in, choice / routing.num_chosen), op.in.num_columns, row_of(op.out, routing.rows[choice]));
  });
}

void combine(ThreadPool& pool, const Combine& op) {
  const Routing& routing = op.routing;
  const int width = op.out.num_columns;
  for_each_row(pool, op.out.num_rows, width * routing.num_chosen, [&](int64_t token) {
    float* out = row_of(op.out, token);
    std::fill_n(out, width, 0.f);
    for (int64_t choice = token * routing.num_chosen; choice < (token + 1) * routing.num_chosen; ++choice) {
      if (routing.rows[choice] < 0) continue;
      const float* in = row_of(op.in, routing.rows[choice]);
      const float share = routing.shares[choice];
      for (int i = 0; i < width; ++i) out[i] += share * in[i];
    }
  });
}

}  // namespace tessera::cpu
