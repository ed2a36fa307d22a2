// Everything here follows committed tokens and nothing else, so preemption and dropped draws leave it right.
#include "engine/decoder.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace tessera {

Decoder::Decoder(Scheduler& scheduler, Outbox& outbox, const DecoderOptions& options, std::function<void()> wake)
    : scheduler_(scheduler),
      outbox_(outbox),
      mask_patience_(options.mask_patience),
      speculator_(scheduler, options.speculation),
      constraints_(scheduler, options.speculation.vocab_size, std::move(wake)) {}

void Decoder::open(Arrival arrival) {
  outbox_.open(arrival);
  const SequenceId first = sequence_of(arrival.id, 0);
  scheduler_.add(first, std::move(arrival.prompt), std::move(arrival.options), arrival.beams ? 1 : arrival.num_choices);
  if (arrival.beams) {
    beams_.try_emplace(arrival.id, arrival.id, std::move(*arrival.beams), std::move(*arrival.editor));
    return;
  }
  for (int32_t choice = 0; choice < arrival.num_choices; ++choice) {
    if (arrival.editor) editors_.emplace(first + choice, *arrival.editor);
    if (!arrival.constraints.empty()) constraints_.add(first + choice, std::move(arrival.constraints[choice]));
    if (arrival.guess) speculator_.add_guess(first + choice, arrival.guess);
  }
  constraints_.flush();
}

void Decoder::end(SequenceId id, FinishReason finish, const std::string& error) {
  if (!outbox_.is_open(id)) return;
  send({.request = request_of(id), .choice = index_of(id), .finish = finish, .time = Clock::now(), .error = error});
}

void Decoder::cut_short(RequestId request) {
  if (!running_beams(request).empty()) {
    BeamRun& run = beams_.at(request);
    run.cut_short();
    send_hypotheses(request, run, Clock::now());
  }
  for (int32_t choice = 0; choice < max_choices; ++choice) end(sequence_of(request, choice), FinishReason::cancelled);
}

std::span<const Continuation> Decoder::running_beams(RequestId request) const {
  const auto run = beams_.find(request);
  return run != beams_.end() ? run->second.running() : std::span<const Continuation>{};
}

// A choice's last event takes all that it had with it. A search goes on while any of its choices is wanted.
void Decoder::send(Event event) {
  const RequestId request = event.request;
  const SequenceId id = sequence_of(request, event.choice);
  const bool is_last = event.finish != FinishReason::none;
  outbox_.add(std::move(event));
  if (!is_last) return;
  if (const auto run = beams_.find(request); run != beams_.end()) {
    for (int32_t choice = 0; choice < max_beam_width; ++choice) {
      if (outbox_.is_open(sequence_of(request, choice))) return;
    }
    run->second.cancel(scheduler_);
    beams_.erase(run);
    return;
  }
  scheduler_.cancel(id);
  editors_.erase(id);
  constraints_.remove(id);
  speculator_.remove(id);
}

void Decoder::prepare_plan() {
  if (!constraints_.empty()) {
    for (Event& event : constraints_.collect()) send(std::move(event));
  }
  speculator_.propose();
}

LogitEditor* Decoder::editor_of(SequenceId id) {
  if (const auto run = beams_.find(request_of(id)); run != beams_.end()) return &run->second.editor_of(id);
  const auto editor = editors_.find(id);
  return editor != editors_.end() ? &editor->second : nullptr;
}

bool Decoder::begin_draws(std::span<const Draw> draws) {
  bool needs_inputs = false;
  for (const Draw& draw : draws) {
    const bool is_constrained = constraints_.contains(draw.id);
    if (is_constrained && !draw.drafts.empty()) constraints_.look_ahead(draw);
    needs_inputs = needs_inputs || is_constrained || editor_of(draw.id) != nullptr || speculator_.may_judge(draw.id);
  }
  constraints_.flush();
  return needs_inputs;
}

bool Decoder::wants_tokens(std::span<const Draw> draws) const {
  return std::ranges::any_of(draws, [this](const Draw& draw) {
    return beams_.contains(request_of(draw.id)) || speculator_.wants_tokens(draw);
  });
}

void Decoder::await_constraints(std::span<const Draw> draws) {
  if (constraints_.empty()) return;
  for (Event& event : constraints_.collect(draws, Clock::now() + mask_patience_)) send(std::move(event));
}

const SamplingInputs& Decoder::sampling_inputs(std::span<const Draw> draws) {
  await_constraints(draws);
  inputs_.edits.clear();
  inputs_.judgements.clear();
  for (const Draw& draw : draws) {
    if (scheduler_.find(draw.id) == nullptr) continue;  // it has ended since it was planned
    if (constraints_.postpone_if_late(draw.id)) {
      speculator_.hold_back(draw.id);  // or the masks of new drafts could be late for ever
    } else if (speculator_.add_judgements(draw, inputs_.judgements)) {
      add_edits(draw);
    } else {
      scheduler_.drop_samples(draw.id);
    }
  }
  return inputs_;
}

void Decoder::add_edits(const Draw& draw) {
  const bool is_constrained = constraints_.contains(draw.id);
  unmasked_.clear();
  if (LogitEditor* editor = editor_of(draw.id)) {
    editor->add_edits(draw.first_row, is_constrained ? unmasked_ : inputs_.edits, draw.drafts);
  }
  if (is_constrained) constraints_.add_edits(draw, unmasked_, inputs_.edits);
}

void Decoder::take(std::vector<SequenceEvent>& events, Clock::time_point time) {
  for (SequenceEvent& happened : events) {
    const SequenceId id = happened.id;
    if (const auto run = beams_.find(request_of(id)); run != beams_.end()) {
      take_beam(run->second, happened, time);
      continue;
    }
    if (!outbox_.is_open(id)) continue;  // a beam, whose search has just failed
    if (happened.finish == FinishReason::none) {
      if (LogitEditor* editor = editor_of(id)) editor->accept(happened.token);
      speculator_.follow(happened);
    }
    Event event = outbox_.describe(happened, time);
    if (constraints_.contains(id)) {
      constraints_.follow(id, std::move(event));
    } else {
      send(std::move(event));
    }
  }
  constraints_.flush();
}

void Decoder::take_beam(BeamRun& run, SequenceEvent& happened, Clock::time_point time) {
  const RequestId request = request_of(happened.id);
  if (happened.finish == FinishReason::error) {
    for (happened.id = sequence_of(request, 0); beams_.contains(request); ++happened.id) {
      if (outbox_.is_open(happened.id)) send(outbox_.describe(happened, time));
    }
  } else if (run.report(std::move(happened), scheduler_)) {
    send_hypotheses(request, run, time);
  }
}

// The last of these events removes the run.
void Decoder::send_hypotheses(RequestId request, const BeamRun& run, Clock::time_point time) {
  const std::vector<Hypothesis> hypotheses = run.hypotheses();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it must outlive the run
  const SequenceEvent opening = run.opening();
  for (int32_t choice = 0; beams_.contains(request); ++choice) {
    const SequenceId id = sequence_of(request, choice);
    if (!outbox_.is_open(id)) continue;
    if (choice >= std::ssize(hypotheses)) {
      send(
          {.request = request,
           .choice = choice,
           .finish = FinishReason::error,
           .time = time,
           .error = format_text("the search's bans leave only {} hypotheses. Lower n, or ban less.", hypotheses.size()),
           .constraint_failed = true});
      continue;
    }
    const Hypothesis& hypothesis = hypotheses[choice];
    for (size_t i = 0; i < hypothesis.tokens.size(); ++i) {
      SequenceEvent happened = i == 0 ? opening : SequenceEvent{.num_cached_tokens = opening.num_cached_tokens};
      happened.id = id;
      happened.token = hypothesis.tokens[i];
      if (!hypothesis.scores.empty()) happened.scores = hypothesis.scores[i];
      if (i + 1 == hypothesis.tokens.size()) happened.finish = hypothesis.finish;
      Event event = outbox_.describe(happened, time);
      event.beam_score = hypothesis.score;
      send(std::move(event));
    }
  }
}

}  // namespace tessera
