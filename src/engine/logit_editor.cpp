// A token's bias and penalties become one delta, and the constraint one mask.
#include "engine/logit_editor.h"

#include "base/format.h"
#include "base/portable.h"

namespace tessera {

bool LogitEditor::is_needed(const GenerationRequest& request) {
  return !request.logit_bias.empty() || request.presence_penalty != 0 || request.frequency_penalty != 0 ||
         request.constraint;
}

LogitEditor::LogitEditor(const GenerationRequest& request, int32_t vocab_size)
    : presence_penalty_(request.presence_penalty),
      frequency_penalty_(request.frequency_penalty),
      constraint_(request.constraint ? request.constraint->clone() : nullptr),
      num_mask_words_(ceil_div(vocab_size, 32)) {
  for (const auto& [token, bias] : request.logit_bias) entry_of(token).bias += bias;
}

void LogitEditor::add_edits(int32_t row, LogitEdits& edits) {
  for (const auto& [token, bias, count] : entries_) {
    const float penalty = count > 0 ? presence_penalty_ + frequency_penalty_ * static_cast<float>(count) : 0;
    edits.deltas.push_back({.row = row, .token = token, .amount = bias - penalty});
  }
  if (!constraint_) return;
  edits.masked_rows.push_back(row);
  edits.masks.resize(edits.masks.size() + num_mask_words_);
  constraint_->fill_mask(std::span(edits.masks).last(num_mask_words_));
}

bool LogitEditor::accept(int32_t token) {
  if (presence_penalty_ != 0 || frequency_penalty_ != 0) ++entry_of(token).count;
  if (!constraint_) return false;
  // A forbidden token is drawn only when all are.
  if (!constraint_->accept(token)) fail("none of the model's tokens can continue it. Loosen the format.");
  return constraint_->is_finished();
}

LogitEditor::Entry& LogitEditor::entry_of(int32_t token) {
  const auto [found, is_new] = index_by_token_.try_emplace(token, entries_.size());
  if (is_new) entries_.push_back({.token = token});
  return entries_[found->second];
}

}  // namespace tessera
