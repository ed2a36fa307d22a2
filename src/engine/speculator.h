// Decides which choices get drafts, and from where: the caller's guess while it holds, and then n-grams or a model.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "engine/arrival.h"
#include "engine/draft_model.h"
#include "schedule/ngram_drafts.h"

namespace tessera {

struct SpeculationOptions {
  bool ngrams = false;
  DraftModel* model = nullptr;  // in place of n-grams; it must outlive the speculator
  int32_t max_drafts = 0;       // for a sequence in a step
  int32_t max_step_tokens = 0;  // beyond which a step's drafts cost more than they save
  int32_t vocab_size = 0;
  int32_t num_token_ids = 0;
  int32_t max_step_judgements = max_judgements;
};

class Speculator {
 public:
  Speculator(Scheduler& scheduler, const SpeculationOptions& options) : scheduler_(scheduler), options_(options) {}

  // A guess at what follows the choice's tokens so far.
  void add_guess(SequenceId id, std::shared_ptr<const Guess> guess) { guessing_[id] = {std::move(guess)}; }
  // Every token of a choice that goes on.
  void follow(const SequenceEvent& event);
  // No drafts until its next token.
  void hold_back(SequenceId id) { held_back_.insert(id); }
  void remove(SequenceId id);

  // Gives the scheduler drafts for its next plan.
  void propose();
  // Whether the draw's tokens should be known before the next plan, so that drafts can follow them.
  bool wants_tokens(const Draw& draw) const;

  bool may_judge(SequenceId id) const;
  // Adds those of the draw's rows that judge the caller's guess. Returns false, and adds none, if they do not all fit.
  bool add_judgements(const Draw& draw, std::vector<Judgement>& judgements) const;

 private:
  struct Guessing {
    std::shared_ptr<const Guess> guess;
    int32_t num_matched = 0;  // every token since it was made, and fewer than the guess has
  };

  // A choice whose drafts mostly fail rests from them, for longer each time.
  struct Drafting {
    NgramDrafts ngrams;
    float acceptance = 0;  // a moving average
    int32_t num_resting = 0;
    int32_t next_rest = 0;
  };

  bool makes_drafts() const { return options_.ngrams || options_.model != nullptr; }
  int32_t drafts_per_sequence() const;
  void pace(const SequenceEvent& event);

  Scheduler& scheduler_;
  SpeculationOptions options_;
  std::unordered_map<SequenceId, Guessing> guessing_;
  std::unordered_map<SequenceId, Drafting> drafting_;  // from a choice's first token on
  std::unordered_set<SequenceId> held_back_;
};

}  // namespace tessera
