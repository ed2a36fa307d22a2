// Edits, ranks and scores logits. Drawing a token, which is worth vectors, is in kernels/sample.h.
#include "cpu/sampling.h"

#include <bit>
#include <span>

namespace tessera::cpu {
namespace {

using Logits = std::span<const float>;

bool are_finite(Logits logits) {
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

// Of finite logits.
class LogSoftmax {
 public:
  explicit LogSoftmax(Logits logits) : highest_(std::ranges::max(logits)) {
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - highest_);
    log_total_ = std::log(total);
  }

  float operator()(float logit) const { return static_cast<float>(double{logit} - highest_ - log_total_); }

 private:
  float highest_;
  double log_total_ = 0;
};

// Gives each entry its token: an insertion sort, in which the last of a full list drops out.
template <class Entry>
void list_largest(Logits logits, std::span<Entry> list) {
  for (size_t id = 0; id < logits.size(); ++id) {
    size_t place = std::min(id, list.size());
    for (; place > 0 && logits[id] > logits[list[place - 1].token]; --place) {
      if (place < list.size()) list[place].token = list[place - 1].token;
    }
    if (place < list.size()) list[place].token = static_cast<int32_t>(id);
  }
}

std::span<Candidate> list_of(const CandidateLists& lists, int64_t row) {
  if (lists.offsets == nullptr) return {};
  return {lists.candidates + lists.offsets[row], lists.candidates + lists.offsets[row + 1]};
}

void edit_row(const EditLogits& op, const RowEdit& edit) {
  const std::span<float> logits(row_of(op.logits, edit.row), op.logits.num_columns);
  const int32_t* word = op.words + edit.first_word;
  const auto add_pairs = [&](int32_t count) {
    for (int32_t i = 0; i < count; ++i, word += 2) {
      logits[word[0]] = edited(logits[word[0]], logits[word[0]] + std::bit_cast<float>(word[1]));
    }
  };
  if (edit.log_softmax != 0 && are_finite(logits)) {
    const LogSoftmax log_softmax(logits);
    for (float& logit : logits) logit = edited(logit, log_softmax(logit));
  }
  add_pairs(edit.num_biases);
  for (int32_t i = 0; i < edit.num_repeats; ++i, ++word) {
    logits[*word] = penalized(logits[*word], edit.repetition_penalty);
  }
  add_pairs(edit.num_penalties);
  for (int32_t i = 0; i < edit.num_bans; ++i, ++word) logits[*word] = edited(logits[*word], banned_logit);
  for (int32_t id = 0; edit.num_mask_words > 0 && id < op.logits.num_columns; ++id) {
    if ((word[id / 32] >> id % 32 & 1) == 0) logits[id] = edited(logits[id], banned_logit);
  }
  if (edit.top_p >= 0) op.samples[edit.row].top_p = edit.top_p;
}

void score_row(const Score& op, int64_t row) {
  const Logits logits(row_of(op.logits, row), op.logits.num_columns);
  TokenScores& out = op.out[row];
  if (op.tokens[row] < 0 || !are_finite(logits)) {
    out.logprob = std::numeric_limits<float>::quiet_NaN();
    out.num_top = 0;
    return;
  }
  const LogSoftmax log_softmax(logits);
  out.logprob = log_softmax(logits[op.tokens[row]]);
  out.num_top = std::min(op.num_top[row], op.num_candidates);
  const std::span<ScoredToken> top(out.top, out.num_top);
  list_largest(logits.first(op.num_candidates), top);
  for (ScoredToken& each : top) each.logprob = log_softmax(logits[each.token]);
  for (Candidate& each : list_of(op.beams, row)) each.logprob = log_softmax(logits[each.token]);
}

}  // namespace

void SamplingBackend::edit_logits(const EditLogits& op) {
  pool().run(op.num_edits, [&](int64_t index, int) { edit_row(op, op.edits[index]); });
}

void SamplingBackend::sample(const Sample& op) { kernels().sample({.pool = &pool()}, op); }

void SamplingBackend::find_candidates(const FindCandidates& op) {
  pool().run(op.logits.num_rows, [&](int64_t row, int) {
    const std::span<Candidate> list = list_of(op.out, row);
    if (list.empty()) return;
    const Logits logits(row_of(op.logits, row), op.logits.num_columns);
    if (!are_finite(logits)) {
      for (Candidate& each : list) each.token = non_finite_token;
      return;
    }
    list_largest(logits, list);
    for (Candidate& each : list) each.score = logits[each.token];
  });
}

void SamplingBackend::score(const Score& op) {
  for_each_row(pool(), op.logits.num_rows, int64_t{10} * op.logits.num_columns, [&](int64_t row) {
    if (op.num_top[row] != unscored) score_row(op, row);
  });
}

}  // namespace tessera::cpu
