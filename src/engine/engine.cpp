// Loads a model, checks requests, and hands them to the step loop.
#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "base/format.h"
#include "base/random.h"
#include "engine/request_checks.h"
#include "engine/setup.h"
#include "engine/step_loop.h"

namespace tessera {
namespace {

// Below this, dividing by the temperature can overflow, and the draw is greedy in all but exact ties.
constexpr float min_temperature = 1e-6f;
constexpr int32_t default_draft_tokens = 4;

SampleRow sampling_of(const GenerationRequest& request, int32_t vocab_size, uint64_t seed) {
  const bool keeps_one = request.top_p == 0 && request.top_p_decay == 1;
  if (request.temperature < min_temperature || keeps_one || request.beam_width > 1) return {};
  return {.temperature = std::min(request.temperature, max_temperature),
          .top_k = request.top_k > 0 && request.top_k < vocab_size ? request.top_k : 0,
          .top_p = request.top_p,
          .seed = seed,
          .min_p = request.min_p};
}

uint64_t entropy() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

// Each member uses those before it.
struct LoadedModel {
  void load(const ModelFiles& files, const MemoryPlan& plan, const EngineOptions& options, const Progress& progress,
            std::optional<int32_t> num_token_ids) {
    spec = files.spec;
    memory = plan;
    weights = files.checkpoint ? load_weights(*files.checkpoint, *backend, plan.dtype, progress)
                               : random_weights(spec, *backend, plan.dtype);
    if (!files.adapters.empty()) adapters = load_adapters(spec, files.adapters, *backend, plan.dtype);
    runner.emplace(*backend, spec, weights, memory,
                   RunnerOptions{.num_token_ids = num_token_ids, .graphs = options.cuda_graphs, .adapters = &adapters});
  }

  SchedulerOptions scheduler_options(const EngineOptions& options) const {
    return {.limits = memory.limits,
            .layout = memory.layout(),
            .num_pages = memory.num_pages,
            .prefix_cache = options.prefix_cache && !spec.two_positions,
            .short_context = spec.short_context,
            .two_positions = spec.two_positions};
  }

  std::unique_ptr<Backend> backend;
  ModelSpec spec;
  MemoryPlan memory;
  Weights weights;
  Adapters adapters;
  std::optional<Runner> runner;
};

}  // namespace

// Each member uses those before it.
struct Engine::State {
  const AdapterUse& adapter_of(const GenerationRequest& request) const {
    if (request.adapter.empty()) return plain;
    const auto found = std::ranges::find(adapter_names, request.adapter);
    if (found == adapter_names.end()) {
      fail("there is no adapter named '{:.100}'. Load it with --adapter NAME=DIR.", request.adapter);
    }
    return model.adapters.uses[found - adapter_names.begin()];
  }

  RequestLimits limits_of(const GenerationRequest& request) const {
    const StepLimits& limits = model.memory.limits;
    return {.vocab_size = model.spec.vocab_size,
            .num_token_ids = model.runner->num_token_ids(),
            .num_virtual_tokens = static_cast<int32_t>(adapter_of(request).virtual_ids.size()),
            .max_context = limits.max_context,
            .model_context = model.spec.max_context,
            .max_prompt_tokens = model.spec.two_positions ? std::optional(limits.max_tokens) : std::nullopt,
            .max_beam_width = std::min(widest_search, limits.max_slices)};
  }

  Arrival take_apart(GenerationRequest request, const std::shared_ptr<EventQueue>& events);

  LoadedModel model;
  LoadedModel draft;  // on a back end of its own, for its own scratch memory and graphs
  std::optional<DraftModel> draft_model;
  std::vector<std::string> adapter_names;
  AdapterUse plain;
  int32_t widest_search = 0;
  std::optional<StepLoop> loop;
  std::atomic<uint64_t> seed_counter = entropy();
};

Arrival Engine::State::take_apart(GenerationRequest request, const std::shared_ptr<EventQueue>& events) {
  const RequestLimits limits = limits_of(request);
  check_request(request, limits);
  const AdapterUse& adapter = adapter_of(request);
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
  const uint64_t seed = request.seed ? *request.seed : scramble(seed_counter++);
  const SampleRow sampling = sampling_of(request, limits.vocab_size, seed);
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

MemoryPlan plan_memory(const std::filesystem::path& model_folder, const EngineOptions& options) {
  check_options(options);
  const std::unique_ptr<Backend> backend = make_backend(options);
  return plan_memory(open_models(model_folder, options, false), *backend, options);
}

Engine::Engine(const std::filesystem::path& model_folder, const EngineOptions& options,
               std::unique_ptr<Backend> given_backend)
    : state_(std::make_unique<State>()) {
  check_options(options);
  LoadedModel& model = state_->model;
  model.backend = given_backend ? std::move(given_backend) : make_backend(options);
  const EngineFiles files = open_models(model_folder, options, !options.random_weights);
  const MemoryPlan plan = plan_memory(files, *model.backend, options);
  if (!plan.fits()) throw Error(plan.shortfall);
  model.load(files.model, plan, options, options.on_load_progress, options.num_token_ids);
  const int32_t num_token_ids = model.runner->num_token_ids();

  if (files.draft) {
    LoadedModel& draft = state_->draft;
    draft.backend = make_backend(options);
    draft.load(*files.draft, *plan.draft, options, {}, num_token_ids);
    SchedulerOptions scheduling = draft.scheduler_options(options);
    scheduling.limits.max_context = std::min(scheduling.limits.max_context, plan.draft->num_pages * plan.page_size);
    state_->draft_model.emplace(*draft.runner, scheduling, draft.spec.vocab_size);
  }
  for (const AdapterOption& adapter : options.adapters) state_->adapter_names.push_back(adapter.name);
  state_->widest_search = options.max_beam_width.value_or(max_beam_width);

  const SpeculationOptions speculation{.ngrams = options.draft == ngram_drafts,
                                       .model = files.draft ? &*state_->draft_model : nullptr,
                                       .max_drafts = options.draft_tokens.value_or(default_draft_tokens),
                                       .max_step_tokens = max_speculative_tokens(plan.device),
                                       .vocab_size = model.spec.vocab_size,
                                       .num_token_ids = num_token_ids};
  state_->loop.emplace(
      *model.runner,
      StepLoopOptions{.scheduler = model.scheduler_options(options),
                      .decoder = {speculation, options.mask_patience},
                      .plans_outstanding = options.plans_outstanding.value_or(plan.device.is_gpu ? 2 : 1),
                      .on_step = options.on_step});
}

Engine::Engine(const std::string& model, const EngineOptions& options) : Engine(model, options, nullptr) {}

Engine::~Engine() = default;

const ModelSpec& Engine::spec() const { return state_->model.spec; }

const MemoryPlan& Engine::memory_plan() const { return state_->model.memory; }

bool Engine::has_kv_scales() const { return state_->model.weights.has_kv_scales; }

int32_t Engine::max_new_tokens(const GenerationRequest& request) const {
  return tessera::max_new_tokens(request, state_->limits_of(request));
}

void Engine::validate(const GenerationRequest& request) const { check_request(request, state_->limits_of(request)); }

RequestId Engine::submit(GenerationRequest request, const std::shared_ptr<EventQueue>& events) {
  std::vector<GenerationRequest> one;
  one.push_back(std::move(request));
  return submit(std::move(one), events).front();
}

std::vector<RequestId> Engine::submit(std::vector<GenerationRequest> requests,
                                      const std::shared_ptr<EventQueue>& events) {
  std::vector<Arrival> arrivals;
  arrivals.reserve(requests.size());
  for (GenerationRequest& request : requests) arrivals.push_back(state_->take_apart(std::move(request), events));
  return state_->loop->submit(std::move(arrivals));
}

void Engine::cancel(RequestId request) { state_->loop->cancel(request, std::nullopt); }

void Engine::cancel(RequestId request, int32_t choice) { state_->loop->cancel(request, choice); }

EngineStatistics Engine::statistics() const { return state_->loop->statistics(); }

void Engine::check_health() const { state_->loop->check_health(); }

}  // namespace tessera
