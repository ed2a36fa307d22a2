// What the scheduler is told of a sequence, what it keeps of it, and what it reports.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "schedule/page_tables.h"
#include "schedule/step.h"
#include "tessera/tokens.h"

namespace tessera {

using SequenceId = uint64_t;

struct SequenceOptions {
  int32_t max_tokens = std::numeric_limits<int32_t>::max();  // to generate
  SampleRow sampling;                                        // `slice` and `back` are ignored
  std::vector<int32_t> stop_tokens;
  std::string cache_salt;
  int32_t num_top = unscored;  // alternatives in the scores of each output token
  int32_t num_prompt_top = unscored;
  std::vector<std::vector<int32_t>> stop_sequences;  // matched against the output alone
  int32_t min_tokens = 0;                            // no stop sequence ends a shorter output
  int32_t adapter = no_adapter;
  bool wants_logits = false;
  bool wants_prompt_logits = false;  // only with `num_prompt_top`
  // If not 0, this is a beam: its events bring so many candidates and no token, and after each it waits for `branch`.
  int32_t num_candidates = 0;
  int32_t num_beams = 1;  // that it will branch into. It starts only when there are rows for them all
};

// Entry i of each list is for the prompt's token i + 1.
struct PromptResults {
  std::vector<TokenScores> scores;
  std::vector<float> logits;  // if they are wanted
};

// In a beam's events, and in the one event of a sequence whose `max_tokens` is 0.
inline constexpr int32_t no_token = -1;

// What became of the draft for a token's place.
enum class Verdict : uint8_t { no_draft, accepted, rejected };

struct SequenceEvent {
  SequenceId id = 0;
  int32_t token = 0;  // `non_finite_token` with FinishReason::error
  FinishReason finish = FinishReason::none;
  Verdict verdict = Verdict::no_draft;
  int32_t num_cached_tokens = 0;  // of the prompt
  std::optional<TokenScores> scores;
  std::shared_ptr<const PromptResults> prompt;  // in the first event
  std::vector<Candidate> candidates;
  std::vector<float> logits;
};

// A choice that has yet to fork.
struct Follower {
  SequenceId id = 0;
  SampleRow sampling;
};

// Only the scheduler changes it. num_settled <= num_computed, and that passes length() only by drafts.
struct Sequence {
  SequenceId id = 0;
  std::shared_ptr<const SequenceOptions> options;
  SampleRow sampling;
  std::vector<int32_t> tokens;  // the prompt, then the committed output
  int32_t num_prompt_tokens = 0;
  int32_t max_length = 0;
  std::optional<int32_t> num_cached_tokens;  // set when it first runs
  std::vector<Follower> followers;
  std::vector<int32_t> drafts;  // to follow `tokens`

  // Committed so far. Null if they are not wanted, or have been reported. Choices share them once they are complete.
  std::shared_ptr<PromptResults> prompt;
  int32_t num_scored = 0;  // once the outstanding plans have run

  int32_t num_pending = 0;   // outstanding plans that sample for it
  int32_t num_computed = 0;  // once the outstanding plans have run
  int32_t num_settled = 0;   // computed, and known to have led to finite logits

  bool is_paused = false;
  bool awaits_branch = false;
  // Drafts have been computed in them, or they come from the prefix cache and a window may have hidden a NaN.
  bool has_unproven_pages = false;
  bool stands_alone = false;  // it takes no cached pages and no drafts, so a NaN is its own

  std::optional<int32_t> row;  // while it runs
  PageTable table;
  bool is_long = false;          // its keys have the long frequencies
  std::string salt;              // all but the tokens that its keys and values depend on
  int64_t last_step = -1;        // that uses its row and pages
  int64_t first_valid_step = 0;  // what earlier steps sample for it is dropped

  int32_t num_known() const { return static_cast<int32_t>(tokens.size()); }
  int32_t length() const { return num_known() + num_pending; }
  bool is_beam() const { return options->num_candidates > 0; }
  bool is_ending() const { return length() == max_length; }  // its last token is on the way
  bool is_held() const { return is_paused || awaits_branch; }
  int32_t num_scores() const { return static_cast<int32_t>(prompt->scores.size()); }
  bool lacks_prompt_scores() const { return prompt && num_scores() < num_prompt_tokens - 1; }
  // Logits are not cached, so the last token is always computed, and so is each whose logits are yet to be scored.
  int32_t num_skippable() const { return lacks_prompt_scores() ? num_scores() : num_known() - 1; }
  // For itself, and for the beams that it is about to become.
  int32_t num_rows_needed() const { return num_known() == num_prompt_tokens ? options->num_beams : 1; }
};

}  // namespace tessera
