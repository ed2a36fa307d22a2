// Drafts change no token, so everything here is a matter of speed, but for the judging of a guess by its logits.
#include "engine/speculator.h"

#include <algorithm>

namespace tessera {
namespace {

// The share of drafts below which they lose time. A lookup costs only the check; a model also costs its own steps.
constexpr float least_ngram_acceptance = 0.25f;
constexpr float least_model_acceptance = 0.5f;
constexpr float averaged_drafts = 16;
constexpr int32_t shortest_rest = 16;  // in tokens
constexpr int32_t longest_rest = 256;

bool is_decoding(const Sequence* sequence) {
  return sequence != nullptr && sequence->num_pending == 0 && sequence->num_computed == sequence->num_known() - 1;
}

}  // namespace

void Speculator::follow(const SequenceEvent& event) {
  held_back_.erase(event.id);
  if (const auto found = guessing_.find(event.id); found != guessing_.end()) {
    auto& [guess, num_matched] = found->second;
    const bool matches = event.token == guess->tokens[num_matched++];
    if (!matches || num_matched == std::ssize(guess->tokens)) guessing_.erase(found);
  } else if (makes_drafts()) {
    pace(event);
  }
}

void Speculator::pace(const SequenceEvent& event) {
  const float least = options_.model != nullptr ? least_model_acceptance : least_ngram_acceptance;
  const float ample = least + 0.25f;
  auto found = drafting_.find(event.id);
  if (found == drafting_.end()) {
    found = drafting_.emplace(event.id, Drafting{NgramDrafts(options_.num_token_ids), ample, 0, shortest_rest}).first;
  }
  Drafting& choice = found->second;
  choice.num_resting = std::max(0, choice.num_resting - 1);
  if (event.verdict == Verdict::no_draft) return;
  choice.acceptance += ((event.verdict == Verdict::accepted ? 1.f : 0.f) - choice.acceptance) / averaged_drafts;
  if (choice.acceptance > ample) choice.next_rest = shortest_rest;
  if (choice.acceptance >= least) return;
  choice.num_resting = choice.next_rest;
  choice.next_rest = std::min(2 * choice.next_rest, longest_rest);
  choice.acceptance = least + 0.1f;  // a few failures end the next trial
}

void Speculator::remove(SequenceId id) {
  guessing_.erase(id);
  held_back_.erase(id);
  if (drafting_.erase(id) > 0 && options_.model != nullptr) options_.model->forget(id);
}

int32_t Speculator::drafts_per_sequence() const {
  const int32_t num_running = std::max(1, scheduler_.num_running());
  return std::min(options_.max_drafts,
                  std::min(options_.max_step_tokens - num_running, scheduler_.max_drafts()) / num_running);
}

void Speculator::propose() {
  for (const auto& [id, guessing] : guessing_) {
    if (held_back_.contains(id)) continue;
    const auto rest = std::span(guessing.guess->tokens).subspan(guessing.num_matched);
    scheduler_.propose(id, {rest.begin(), rest.begin() + std::min<int64_t>(std::ssize(rest), options_.max_drafts)});
  }
  const int32_t count = drafts_per_sequence();
  std::vector<const Sequence*> for_model;
  for (auto& [id, choice] : drafting_) {
    const Sequence* sequence = count > 0 && choice.num_resting == 0 ? scheduler_.find(id) : nullptr;
    if (sequence != nullptr && sequence->num_pending > 0) continue;  // in another stage of a pipeline
    if (!is_decoding(sequence)) {
      if (options_.model != nullptr) options_.model->forget(id);
    } else if (held_back_.contains(id) || sequence->num_known() + 1 == sequence->max_length) {
      continue;
    } else if (options_.model != nullptr) {
      for_model.push_back(sequence);
    } else {
      scheduler_.propose(id, choice.ngrams.propose(sequence->tokens, count));
    }
  }
  if (for_model.empty()) return;
  for (auto& [id, drafts] : options_.model->draft(for_model, count)) scheduler_.propose(id, std::move(drafts));
}

bool Speculator::wants_tokens(const Draw& draw) const {
  if (!draw.drafts.empty() || guessing_.contains(draw.id)) return true;
  if (!makes_drafts() || drafts_per_sequence() <= 0) return false;
  const auto found = drafting_.find(draw.id);
  return found == drafting_.end() || found->second.num_resting == 0;
}

bool Speculator::may_judge(SequenceId id) const {
  const auto found = guessing_.find(id);
  return found != guessing_.end() && (found->second.guess->threshold || !found->second.guess->logits.empty());
}

// A row judges the guess at its place whether or not the step went on to compute that token, so the output does not
// depend on how many drafts there was room for.
bool Speculator::add_judgements(const Draw& draw, std::vector<Judgement>& judgements) const {
  if (!may_judge(draw.id)) return true;
  const auto& [guess, num_matched] = guessing_.at(draw.id);
  const int64_t count = std::min(std::ssize(draw.drafts) + 1, std::ssize(guess->tokens) - num_matched);
  if (std::ssize(judgements) + count > options_.max_step_judgements) return false;
  for (int32_t index = 0; index < count; ++index) {
    const int64_t place = num_matched + index;
    Judgement& judgement = judgements.emplace_back(Judgement{
        .row = draw.first_row + index, .draft = guess->tokens[place], .threshold = guess->threshold.value_or(-1)});
    if (guess->logits.empty()) {  // the guesser was certain
      judgement.logits.assign(options_.vocab_size, banned_logit);
      judgement.logits[judgement.draft] = 0;
    } else {
      const auto logits = guess->logits.begin() + place * options_.vocab_size;
      judgement.logits.assign(logits, logits + options_.vocab_size);
    }
  }
  return true;
}

}  // namespace tessera
