// The step loop's scheduler and decoder, turned by the caller. Every slot always has its rows, and one page that stands
// for no memory, so each active slot is in each plan.
#include <algorithm>
#include <random>
#include <utility>

#include "base/format.h"
#include "engine/decoder.h"
#include "engine/generation_state.h"
#include "engine/logits_runner.h"
#include "engine/request_checks.h"
#include "tessera/decoder.h"

namespace tessera {
namespace {

constexpr const char* not_finite =
    "the logits hold a NaN or plus infinity. With fp16 that is usually an overflow: compute them in bf16 or fp32.";

BatchDecoderOptions checked(BatchDecoderOptions options) {
  check_count("vocab_size", options.vocab_size, 1, (1 << 20) - 1);
  check_count("num_slots", options.num_slots, 1, 1 << 15);
  check_count("max_beam_width", options.max_beam_width, 1, max_beam_width);
  check_count("max_draft_tokens", options.max_draft_tokens, 0, max_draft_tokens);
  check_count("max_context", options.max_context, 2, 1 << 24);
  check_count("threads", options.threads, 1, 1024);
  return options;
}

SchedulerOptions scheduling(const BatchDecoderOptions& options) {
  const int32_t num_rows = options.num_slots * options.max_beam_width;
  return {.limits = {.max_tokens = 1 << 30,
                     .max_slices = num_rows,
                     .max_context = options.max_context,
                     .max_samples = num_rows + options.num_slots * options.max_draft_tokens},
          .layout = {.page_size = options.max_context},
          .num_pages = 3 * num_rows,  // a row's own, one that it is copied from, and one in reserve
          .prefix_cache = false};
}

void refuse_unsupported(const GenerationRequest& request) {
  const std::pair<const char*, bool> of_a_model[] = {{"prompt_logprobs", request.prompt_logprobs.has_value()},
                                                     {"adapter", !request.adapter.empty()},
                                                     {"prompt_table", request.prompt_table != nullptr},
                                                     {"context_logits", request.context_logits},
                                                     {"generation_logits", request.generation_logits}};
  for (const auto& [name, is_used] : of_a_model) {
    if (is_used) fail("{} needs a model, and a BatchDecoder has none. Leave it out.", name);
  }
  if (!request.draft_tokens.empty()) fail("a BatchDecoder takes draft_tokens with each step. Put them in a SlotInput.");
  if (request.num_choices > 1 && request.beam_width == 1) {
    fail("num_choices is {}, but without beams a slot has one choice. Start a slot for each.", request.num_choices);
  }
  if (request.max_tokens == 0) fail("max_tokens is 0, which leaves nothing to decode. Give at least 1.");
}

}  // namespace

class BatchDecoder::Slots {
 public:
  Slots(const BatchDecoderOptions& options, const Stream& stream)
      : options_(checked(options)),
        stream_(stream),
        runner_(stream, options.threads,
                {.vocab_size = options.vocab_size,
                 .max_slices = options.num_slots * options.max_beam_width,
                 .max_samples = options.num_slots * std::max(options.max_beam_width, options.max_draft_tokens + 1),
                 .max_judgements = options.num_slots * options.max_draft_tokens}),
        scheduler_(scheduling(options)),
        decoder_(scheduler_, outbox_,
                 {.speculation = {.max_drafts = options.max_draft_tokens,
                                  .vocab_size = options.vocab_size,
                                  .num_token_ids = options.vocab_size,
                                  .max_step_judgements = options.num_slots * options.max_draft_tokens},
                  .mask_patience = std::chrono::years(1)},
                 [] {}),
        slots_(options.num_slots) {}

  void start(int32_t index, GenerationRequest request) {
    Slot& slot = at(index);
    if (slot.request) fail("slot {} has a request. Finalize that first.", index);
    refuse_unsupported(request);
    if (request.beam_width > options_.max_beam_width) {
      fail("beam_width is {}, but the decoder's max_beam_width is {}. Lower the first or raise the second.",
           request.beam_width, options_.max_beam_width);
    }
    const int32_t beam_width = request.beam_width;
    check_request(request, limits());
    Arrival arrival =
        take_apart(std::move(request), limits(), {}, std::uniform_int_distribution<uint64_t>()(entropy_), events_);
    // A late answer of a constraint must not find the slot's next request under the same id.
    arrival.id = ++num_requests_ * slots_.size() + index;
    slot = {.request = arrival.id, .beam_width = beam_width, .num_open = arrival.num_choices};
    slot.state.finished = false;
    slot.state.choices.resize(arrival.num_choices);
    decoder_.open(std::move(arrival));
  }

  StreamEvent launch(const std::vector<SlotInput>& inputs, const std::vector<bool>& active) {
    if (is_launched_) fail("a step has been launched already. Wait for it first.");
    for (Turn& turn : read_turns(inputs, active)) {
      Slot& slot = slots_[turn.slot];
      slot.logits = std::move(turn.logits);
      if (turn.guess) decoder_.add_guess(slot.sequence(0), std::move(turn.guess));
    }
    is_launched_ = true;
    decoder_.prepare_plan();
    for (const Slot& slot : slots_) {
      if (slot.state.finished) continue;
      for (int32_t beam = 0; beam < slot.num_beams(); ++beam) scheduler_.set_paused(slot.sequence(beam), !slot.logits);
    }
    const StepPlan& plan = scheduler_.plan();
    if (plan.empty()) return {};

    draws_ = scheduler_.planned_draws();
    decoder_.begin_draws(draws_);
    const SamplingInputs& sampling = decoder_.sampling_inputs(draws_);
    return runner_.launch(plan, rows_of_draws(), sampling.edits, sampling.judgements);
  }

  void wait() {
    if (!is_launched_) return;
    for (Slot& slot : slots_) {
      if (!slot.logits) continue;
      slot.state.new_tokens.clear();
      ++slot.state.num_steps;
    }
    if (!draws_.empty()) decoder_.take(scheduler_.commit(runner_.wait()), Decoder::Clock::now());
    decoder_.await_constraints(draws_);
    for (const Draw& draw : std::exchange(draws_, {})) {
      // After a NaN behind drafts the scheduler would compute the sequence again, which only the caller could.
      const Sequence* sequence = scheduler_.find(draw.id);
      if (sequence != nullptr && sequence->stands_alone) decoder_.end(draw.id, FinishReason::error);
    }
    read_events();
    for (Slot& slot : slots_) {
      if (slot.logits && slot.beam_width > 1) read_beams(slot);
      slot.logits.reset();
    }
    is_launched_ = false;
  }

  const SlotState& state(int32_t index) { return at(index).state; }

  std::vector<GeneratedChoice> finalize(int32_t index) {
    Slot& slot = at(index);
    if (!slot.request) fail("slot {} has no request to finalize.", index);
    if (slot.logits) fail("slot {} is in a step that has been launched. Wait for it first.", index);
    decoder_.cut_short(*slot.request);
    read_events();
    SlotState last = std::exchange(slot, {}).state;
    if (!last.error.empty()) throw Error(last.error);
    return std::move(last.choices);
  }

 private:
  struct Slot {
    std::optional<RequestId> request;
    int32_t beam_width = 1;
    int32_t num_open = 0;          // choices
    std::optional<Tensor> logits;  // while it is in a launched step
    SlotState state;

    SequenceId sequence(int32_t beam) const { return sequence_of(request.value_or(0), beam); }
    int32_t num_beams() const { return std::max(1, static_cast<int32_t>(state.parents.size())); }
  };

  // A slot's input, checked and where the device can read it.
  struct Turn {
    int32_t slot = 0;
    Tensor logits;
    std::shared_ptr<const Guess> guess;
  };

  Slot& at(int32_t index) {
    check_count("the slot", index, 0, options_.num_slots - 1);
    return slots_[index];
  }

  Slot& slot_of(RequestId request) { return slots_[request % slots_.size()]; }

  RequestLimits limits() const {
    return {.vocab_size = options_.vocab_size,
            .num_token_ids = options_.vocab_size,
            .max_context = options_.max_context,
            .model_context = options_.max_context,
            .max_beam_width = options_.max_beam_width};
  }

  std::vector<Turn> read_turns(const std::vector<SlotInput>& inputs, const std::vector<bool>& active) const {
    if (inputs.size() > slots_.size()) fail("there are {} inputs, but only {} slots.", inputs.size(), slots_.size());
    if (!active.empty() && active.size() != inputs.size()) {
      fail("`active` has {} entries, but must have none, or one for each of {} inputs.", active.size(), inputs.size());
    }
    std::vector<Turn> turns;
    for (int32_t index = 0; index < std::ssize(inputs); ++index) {
      const Slot& slot = slots_[index];
      if (slot.state.finished || (!active.empty() && !active[index])) continue;
      try {
        turns.push_back({.slot = index, .guess = read_guess(slot, inputs[index])});
        turns.back().logits = read_logits(slot, inputs[index]);
      } catch (const Error& error) {
        fail("slot {}: {}", index, error.what());
      }
    }
    return turns;
  }

  std::shared_ptr<const Guess> read_guess(const Slot& slot, const SlotInput& input) const {
    if (input.draft_tokens.empty() && input.draft_logits.empty() && !input.draft_acceptance_threshold) return nullptr;
    if (std::ssize(input.draft_tokens) > options_.max_draft_tokens) {
      fail("there are {} drafts, but the decoder's max_draft_tokens is {}. Give fewer, or raise it.",
           input.draft_tokens.size(), options_.max_draft_tokens);
    }
    GenerationRequest drafts{.prompt = {0},
                             .beam_width = slot.beam_width,
                             .draft_tokens = input.draft_tokens,
                             .draft_logits = input.draft_logits,
                             .draft_acceptance_threshold = input.draft_acceptance_threshold};
    check_request(drafts, limits());
    return take_apart(std::move(drafts), limits(), {}, 0, nullptr).guess;
  }

  Tensor read_logits(const Slot& slot, const SlotInput& input) const {
    const Tensor& logits = input.logits;
    if (logits.dtype() > DType::fp16)
      fail("the logits are {}, but must be fp32, fp16 or bf16.", name_of(logits.dtype()));
    const int64_t width = logits.shape().empty() ? 0 : logits.shape().back();
    if (width < options_.vocab_size) {
      fail("a row has {} logits, but must have vocab_size, {}, or more.", width, options_.vocab_size);
    }
    const int64_t num_rows = logits.size() / width, needed = slot.num_beams() + std::ssize(input.draft_tokens);
    if (num_rows < needed || num_rows > std::max<int64_t>(needed, slot.beam_width)) {
      fail("the logits have {} rows, but need {}: {}.", num_rows, needed,
           slot.beam_width > 1 ? "one for each running beam" : "one, and one after each draft");
    }
    const bool is_on_device = logits.memory() == Memory::device;
    if (is_on_device && !stream_.gpu()) {
      fail("the logits are in device memory, but the decoder runs on the CPU. Give it a stream from Stream::on_gpu().");
    }
    const Tensor rows = logits.view({needed, width});
    return stream_.gpu() && !is_on_device ? rows.to(Memory::device, stream_) : rows;
  }

  std::vector<LogitRow> rows_of_draws() {
    std::vector<LogitRow> rows;
    for (const Draw& draw : draws_) {
      const Tensor& logits = slot_of(request_of(draw.id)).logits.value();
      const int64_t row_bytes = logits.shape().back() * size_of(logits.dtype());
      for (int64_t index = 0; index <= std::ssize(draw.drafts); ++index) {
        rows.push_back({logits.buffer().get() + (index_of(draw.id) + index) * row_bytes, logits.dtype()});
      }
    }
    return rows;
  }

  void read_events() {
    outbox_.deliver();
    for (const Event& event : events_->poll()) {
      Slot& slot = slot_of(event.request);
      SlotState& state = slot.state;
      append(state.choices[event.choice], event);
      if (event.token) state.new_tokens.push_back(*event.token);
      if (event.finish == FinishReason::error) state.error = event.constraint_failed ? event.error : not_finite;
      if (event.finish != FinishReason::none) state.finished = --slot.num_open == 0;
    }
  }

  void read_beams(Slot& slot) const {
    slot.state.new_tokens.clear();
    slot.state.parents.clear();
    for (const auto& [parent, token] : decoder_.running_beams(slot.request.value())) {
      slot.state.new_tokens.push_back(token);
      slot.state.parents.push_back(parent);
    }
  }

  BatchDecoderOptions options_;
  Stream stream_;
  LogitsRunner runner_;
  Scheduler scheduler_;
  Outbox outbox_;
  Decoder decoder_;
  std::shared_ptr<EventQueue> events_ = std::make_shared<EventQueue>();
  std::random_device entropy_;
  std::vector<Slot> slots_;
  uint64_t num_requests_ = 0;
  bool is_launched_ = false;
  std::vector<Draw> draws_;  // of the launched step
};

BatchDecoder::BatchDecoder(const BatchDecoderOptions& options, const Stream& stream)
    : slots_(std::make_unique<Slots>(options, stream)) {}
BatchDecoder::BatchDecoder(BatchDecoder&& other) noexcept = default;
BatchDecoder& BatchDecoder::operator=(BatchDecoder&& other) noexcept = default;
BatchDecoder::~BatchDecoder() = default;

void BatchDecoder::start(int32_t slot, GenerationRequest request) { slots_->start(slot, std::move(request)); }

StreamEvent BatchDecoder::launch(const std::vector<SlotInput>& inputs, const std::vector<bool>& active) {
  return slots_->launch(inputs, active);
}

void BatchDecoder::wait() { slots_->wait(); }

const SlotState& BatchDecoder::state(int32_t slot) const { return slots_->state(slot); }

std::vector<GeneratedChoice> BatchDecoder::finalize(int32_t slot) { return slots_->finalize(slot); }

}  // namespace tessera
