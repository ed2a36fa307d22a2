// Splits a request into what the scheduler, the logit editor, the constraints and the speculator each need.
#include "engine/arrival.h"

#include <algorithm>
#include <utility>

#include "engine/request_checks.h"
#include "model/adapters.h"

namespace tessera {
namespace {

// Below this, dividing by the temperature can overflow, and the draw is greedy in all but exact ties.
constexpr float min_temperature = 1e-6f;

SampleRow sampling_of(const GenerationRequest& request, int32_t vocab_size, uint64_t seed) {
  const bool keeps_one = request.top_p == 0 && request.top_p_decay == 1;
  if (request.temperature < min_temperature || keeps_one || request.beam_width > 1) return {};
  return {.temperature = std::min(request.temperature, max_temperature),
          .top_k = request.top_k > 0 && request.top_k < vocab_size ? request.top_k : 0,
          .top_p = request.top_p,
          .seed = seed,
          .min_p = request.min_p};
}

}  // namespace

Arrival take_apart(GenerationRequest request, const RequestLimits& limits, const AdapterUse& adapter,
                   uint64_t fresh_seed, const std::shared_ptr<EventQueue>& events) {
  Arrival arrival{.num_choices = request.num_choices,
                  .reporting = {.events = events,
                                .num_prepended = num_prepended(request, limits),
                                .prompt_scores = request.prompt_logprobs.has_value(),
                                .context_logits = request.context_logits,
                                .generation_logits = request.generation_logits}};
  if (request.beam_width > 1 && request.max_tokens != 0) arrival.beams = beam_options(request, limits);
  if (const auto constraint = std::exchange(request.constraint, nullptr)) {
    for (int32_t choice = 0; choice < request.num_choices; ++choice) arrival.constraints.push_back(constraint->clone());
  }
  if (LogitEditor::is_needed(request)) arrival.editor.emplace(request, limits.vocab_size);
  if (!request.draft_tokens.empty()) {
    arrival.guess = std::make_shared<const Guess>(
        Guess{std::move(request.draft_tokens), std::move(request.draft_logits), request.draft_acceptance_threshold});
  }

  arrival.prompt.assign(adapter.virtual_ids.begin(), adapter.virtual_ids.begin() + arrival.reporting.num_prepended);
  arrival.prompt.reserve(arrival.prompt.size() + request.prompt.size());
  for (const int32_t id : request.prompt) {
    arrival.prompt.push_back(id < limits.vocab_size ? id : adapter.virtual_ids[id - limits.vocab_size]);
  }
  const SampleRow sampling = sampling_of(request, limits.vocab_size, request.seed.value_or(fresh_seed));
  arrival.options = {.max_tokens = request.max_tokens.value_or(limits.max_context),
                     .sampling = sampling,
                     .stop_tokens = std::move(request.stop_tokens),
                     .cache_salt = std::move(request.cache_salt),
                     .num_top = request.logprobs.value_or(unscored),
                     .num_prompt_top = request.prompt_logprobs.value_or(request.context_logits ? 0 : unscored),
                     .stop_sequences = std::move(request.stop_sequences),
                     .min_tokens = request.min_tokens,
                     .adapter = adapter.slice_adapter,
                     .wants_logits = request.generation_logits,
                     .wants_prompt_logits = request.context_logits};
  if (arrival.beams) {
    arrival.options.num_beams = request.beam_width;
    arrival.options.num_candidates =
        static_cast<int32_t>(std::min<int64_t>(candidates_per_beam(*arrival.beams), limits.num_token_ids));
  }
  return arrival;
}

}  // namespace tessera
