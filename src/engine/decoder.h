// All that open requests need beyond the scheduler: edits, constraints, drafts and beam searches.
#pragma once

#include <chrono>
#include <functional>
#include <unordered_map>

#include "engine/beam_run.h"
#include "engine/constraints.h"
#include "engine/outbox.h"
#include "engine/speculator.h"

namespace tessera {

struct DecoderOptions {
  SpeculationOptions speculation;
  std::chrono::steady_clock::duration mask_patience{};
};

// What the second half of a step needs.
struct SamplingInputs {
  RowEdits edits;
  std::vector<Judgement> judgements;
};

// The step thread's. Its events go to the outbox.
class Decoder {
 public:
  using Clock = std::chrono::steady_clock;

  // `wake` is called on another thread, when `prepare_plan` may let a paused choice go on or release its events.
  Decoder(Scheduler& scheduler, Outbox& outbox, const DecoderOptions& options, std::function<void()> wake);

  void open(Arrival arrival);
  // Ends a choice, if it is open.
  void end(SequenceId id, FinishReason finish, const std::string& error = {});

  // Ends all of a request's choices as cancelled. A search still gives the hypotheses that it has, and its beams.
  void cut_short(RequestId request);
  // It replaces the choice's last guess.
  void add_guess(SequenceId id, std::shared_ptr<const Guess> guess) { speculator_.add_guess(id, std::move(guess)); }
  // How a search's beams follow from those before. None until it has advanced, or once it is over.
  std::span<const Continuation> running_beams(RequestId request) const;

  // The calls of one step, in order.
  void prepare_plan();
  // Returns whether the draws depend on the tokens before them, and so need `sampling_inputs`.
  bool begin_draws(std::span<const Draw> draws);
  // Whether the next plan should wait for these draws' tokens.
  bool wants_tokens(std::span<const Draw> draws) const;
  // Waits, with the patience that it has, for the constraints of these draws to answer.
  void await_constraints(std::span<const Draw> draws);
  // Every earlier draw of these sequences must have been taken. A draw that cannot be made now is dropped, and planned
  // again.
  const SamplingInputs& sampling_inputs(std::span<const Draw> draws);
  void take(std::vector<SequenceEvent>& events, Clock::time_point time);

 private:
  LogitEditor* editor_of(SequenceId id);
  void add_edits(const Draw& draw);
  void take_beam(BeamRun& run, SequenceEvent& happened, Clock::time_point time);
  void send_hypotheses(RequestId request, const BeamRun& run, Clock::time_point time);
  void send(Event event);

  Scheduler& scheduler_;
  Outbox& outbox_;
  Clock::duration mask_patience_;
  std::unordered_map<SequenceId, LogitEditor> editors_;  // of the choices that need one
  std::unordered_map<RequestId, BeamRun> beams_;
  Speculator speculator_;
  Constraints constraints_;
  SamplingInputs inputs_;
  RowEdits unmasked_;
};

}  // namespace tessera
