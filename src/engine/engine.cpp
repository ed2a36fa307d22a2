// Loads a model, checks requests, and hands them to the step loop.
#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <random>

#include "base/format.h"
#include "base/random.h"
#include "engine/setup.h"
#include "engine/step_loop.h"
#include "model/weights.h"

namespace tessera {
namespace {

// Below this, dividing by the temperature can overflow, and the draw is greedy in all but exact ties.
constexpr float min_temperature = 1e-6f;

void check_token_ids(std::string_view field, const std::vector<int32_t>& ids, int32_t vocab_size) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= vocab_size) {
      fail("{} has the token id {} at index {}, but this model's ids are from 0 to {}.", field, ids[i], i,
           vocab_size - 1);
    }
  }
}

void check_between(std::string_view field, float value, float least, float most) {
  if (!(value >= least && value <= most)) fail("{} is {}, but must be from {} to {}.", field, value, least, most);
}

void check_count(std::string_view field, int32_t value, int32_t least, int32_t most) {
  if (value < least || value > most) fail("{} is {}, but must be from {} to {}.", field, value, least, most);
}

SampleRow sampling_of(const GenerationRequest& request, int32_t vocab_size, uint64_t seed) {
  if (request.temperature < min_temperature || request.top_p == 0) return {};
  return {.temperature = std::min(request.temperature, max_temperature),
          .top_k = request.top_k > 0 && request.top_k < vocab_size ? request.top_k : 0,
          .top_p = request.top_p,
          .seed = seed};
}

uint64_t entropy() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

void check_ranges(const GenerationRequest& request) {
  if (request.max_tokens.value_or(0) < 0) fail("max_tokens is {}, but must not be negative.", *request.max_tokens);
  if (!std::isfinite(request.temperature) || request.temperature < 0) {
    fail("temperature is {}, but must be a finite number, 0 or more.", request.temperature);
  }
  if (request.top_k < -1) fail("top_k is {}, but must be positive, or 0 or -1 to turn it off.", request.top_k);
  check_between("top_p", request.top_p, 0, 1);
  check_count("n", request.num_choices, 1, max_choices);
  for (const TokenBias& each : request.logit_bias) check_between("a value of logit_bias", each.bias, -100, 100);
  check_between("presence_penalty", request.presence_penalty, -2, 2);
  check_between("frequency_penalty", request.frequency_penalty, -2, 2);
  check_count("the number of top logprobs", request.logprobs.value_or(0), 0, max_top_logprobs);
  check_count("the number of top logprobs for the prompt", request.prompt_logprobs.value_or(0), 0, max_top_logprobs);
}

// Each member uses those before it.
struct Engine::State {
  std::unique_ptr<Backend> backend;
  ModelSpec spec;
  MemoryPlan memory;
  Weights weights;
  std::optional<Runner> runner;
  std::optional<StepLoop> loop;
  std::atomic<uint64_t> seed_counter = entropy();
};

MemoryPlan plan_memory(const std::filesystem::path& model_folder, const EngineOptions& options) {
  check_options(options);
  const std::unique_ptr<Backend> backend = make_backend(options);
  const ModelSpec spec = read_model_spec(model_folder);
  return plan_memory(spec, *backend, memory_options(options, spec, backend->info()));
}

Engine::Engine(const std::filesystem::path& model_folder, const EngineOptions& options,
               std::unique_ptr<Backend> given_backend)
    : state_(std::make_unique<State>()) {
  check_options(options);
  state_->backend = given_backend ? std::move(given_backend) : make_backend(options);
  Backend& backend = *state_->backend;
  ModelSpec& spec = state_->spec;
  MemoryPlan& memory = state_->memory;

  std::optional<Checkpoint> checkpoint;
  if (!options.random_weights) checkpoint.emplace(open_checkpoint(model_folder));
  spec = checkpoint ? checkpoint->spec : read_model_spec(model_folder);

  memory = plan_memory(spec, backend, memory_options(options, spec, backend.info()));
  if (!memory.fits()) throw Error(memory.shortfall);
  state_->weights = checkpoint ? load_weights(*checkpoint, backend, memory.dtype, options.on_load_progress)
                               : random_weights(spec, backend, memory.dtype);

  state_->runner.emplace(backend, spec, state_->weights, memory,
                         RunnerOptions{.num_token_ids = options.num_token_ids, .graphs = options.cuda_graphs});
  state_->loop.emplace(*state_->runner,
                       SchedulerOptions{.limits = memory.limits,
                                        .page_size = memory.page_size,
                                        .num_pages = memory.num_pages,
                                        .prefix_cache = options.prefix_cache},
                       options.plans_outstanding.value_or(memory.device.is_gpu ? 2 : 1), options.on_step);
}

Engine::~Engine() = default;

const ModelSpec& Engine::spec() const { return state_->spec; }

const MemoryPlan& Engine::memory_plan() const { return state_->memory; }

void Engine::validate(const GenerationRequest& request) const {
  const int32_t context = memory_plan().limits.max_context;
  if (request.prompt.empty()) fail("the prompt has no tokens. Give at least one.");
  if (std::ssize(request.prompt) + (request.max_tokens == 0 ? 0 : 1) > context) {
    fail("the prompt has {} tokens, but the context holds {}, the answer included. Shorten the prompt{}.",
         request.prompt.size(), context,
         context < spec().max_context
             ? format_text(", or raise --max-context and --kv-tokens: the model allows {}", spec().max_context)
             : "");
  }
  check_token_ids("the prompt", request.prompt, spec().vocab_size);
  check_token_ids("stop_token_ids", request.stop_tokens, spec().vocab_size);
  for (const TokenBias& each : request.logit_bias) {
    if (each.token < 0 || each.token >= spec().vocab_size) {
      fail("logit_bias has the token id {}, but this model's ids are from 0 to {}.", each.token, spec().vocab_size - 1);
    }
  }
  if (request.constraint && request.constraint->is_finished()) {
    fail("the answer's format allows no token at all. Loosen it.");
  }
  check_ranges(request);
  const std::pair<const char*, bool> unsupported[] = {{"min_p", request.min_p != 0},
                                                      {"top_p_decay", request.top_p_decay != 1},
                                                      {"repetition_penalty", request.repetition_penalty != 1},
                                                      {"embedding_bias", !request.embedding_bias.empty()},
                                                      {"min_tokens", request.min_tokens != 0},
                                                      {"no_repeat_ngram_size", request.no_repeat_ngram_size != 0},
                                                      {"bad_words", !request.bad_words.empty()},
                                                      {"stop_token_sequences", !request.stop_sequences.empty()},
                                                      {"beam_width", request.beam_width != 1},
                                                      {"draft_token_ids", !request.draft_tokens.empty()},
                                                      {"an adapter", !request.adapter.empty()},
                                                      {"context_logits", request.context_logits},
                                                      {"generation_logits", request.generation_logits}};
  for (const auto& [name, is_used] : unsupported) {
    if (is_used) fail("{} is not supported. Leave it out.", name);
  }
}

RequestId Engine::submit(GenerationRequest request, const std::shared_ptr<EventQueue>& events) {
  std::vector<GenerationRequest> one;
  one.push_back(std::move(request));
  return submit(std::move(one), events).front();
}

std::vector<RequestId> Engine::submit(std::vector<GenerationRequest> requests,
                                      const std::shared_ptr<EventQueue>& events) {
  std::vector<Arrival> arrivals;
  arrivals.reserve(requests.size());
  for (GenerationRequest& request : requests) {
    validate(request);
    const uint64_t seed = request.seed ? *request.seed : scramble(state_->seed_counter++);
    SequenceOptions options{.max_tokens = request.max_tokens.value_or(memory_plan().limits.max_context),
                            .sampling = sampling_of(request, spec().vocab_size, seed),
                            .stop_tokens = std::move(request.stop_tokens),
                            .cache_salt = std::move(request.cache_salt),
                            .num_top = request.logprobs.value_or(unscored),
                            .num_prompt_top = request.prompt_logprobs.value_or(unscored)};
    std::vector<LogitEditor> editors;
    if (LogitEditor::is_needed(request)) {
      editors.reserve(request.num_choices);
      for (int32_t choice = 0; choice < request.num_choices; ++choice) editors.emplace_back(request, spec().vocab_size);
    }
    arrivals.push_back({.prompt = std::move(request.prompt),
                        .options = std::move(options),
                        .num_choices = request.num_choices,
                        .editors = std::move(editors),
                        .events = events});
  }
  return state_->loop->submit(std::move(arrivals));
}

void Engine::cancel(RequestId request) { state_->loop->cancel(request, std::nullopt); }

void Engine::cancel(RequestId request, int32_t choice) { state_->loop->cancel(request, choice); }

EngineStatistics Engine::statistics() const { return state_->loop->statistics(); }

void Engine::check_health() const { state_->loop->check_health(); }

}  // namespace tessera
