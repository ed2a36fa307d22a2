// A request that has been checked and taken apart, on its way to the step thread.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/engine.h"
#include "engine/logit_editor.h"
#include "schedule/sequence.h"

namespace tessera {

struct AdapterUse;
struct RequestLimits;

// A request's choices, or else its beams, are the sequences from sequence_of(request, 0) on.
inline SequenceId sequence_of(RequestId request, int32_t index) { return request * max_choices + index; }
inline RequestId request_of(SequenceId id) { return id / max_choices; }
inline int32_t index_of(SequenceId id) { return static_cast<int32_t>(id % max_choices); }
static_assert(max_beam_width <= max_choices);

// The caller's drafts.
struct Guess {
  std::vector<int32_t> tokens;
  std::vector<float> logits;
  std::optional<float> threshold;
};

// Where a request's events go, and what they carry.
struct Reporting {
  std::shared_ptr<EventQueue> events;
  int32_t num_prepended = 0;  // virtual tokens, which the caller never sees
  bool prompt_scores = false;
  bool context_logits = false;
  bool generation_logits = false;
  std::shared_ptr<const void> loan;  // of its prompt table's rows, held until its last event
};

struct Arrival {
  RequestId id = 0;
  std::vector<int32_t> prompt;
  SequenceOptions options;
  int32_t num_choices = 1;
  Reporting reporting;
  std::optional<LogitEditor> editor;
  std::vector<std::unique_ptr<TokenConstraint>> constraints;  // one for each choice, or none
  std::optional<BeamOptions> beams;
  std::shared_ptr<const Guess> guess;
  std::function<void()> upload_table;  // if set, the step thread calls it before it plans the request
};

// The request must have passed check_request. `fresh_seed` serves if it has no seed.
Arrival take_apart(GenerationRequest request, const RequestLimits& limits, const AdapterUse& adapter,
                   uint64_t fresh_seed, const std::shared_ptr<EventQueue>& events);

}  // namespace tessera
