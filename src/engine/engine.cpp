// Loads a model, checks requests, and hands them to the step loop.
#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "base/format.h"
#include "base/random.h"
#include "checkpoint/generation_config.h"
#include "engine/generation_state.h"
#include "engine/loading.h"
#include "engine/prompt_tables.h"
#include "engine/ranks.h"
#include "engine/request_checks.h"
#include "engine/setup.h"
#include "engine/step_loop.h"
#include "text/tokenizer.h"

namespace tessera {
namespace {

constexpr int32_t default_draft_tokens = 4;

uint64_t entropy() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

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

  int32_t num_virtual_tokens(const GenerationRequest& request) const {
    const auto adapters_own = static_cast<int32_t>(adapter_of(request).virtual_ids.size());
    if (!request.prompt_table) return adapters_own;
    if (adapters_own > 0) fail("prompt_table cannot be combined with a prompt-tuning adapter. Leave one of them out.");
    return count_table_tokens(*request.prompt_table, model.spec.width, options.max_virtual_tokens);
  }

  RequestLimits limits_of(const GenerationRequest& request) const {
    const StepLimits& limits = model.memory.limits;
    return {.vocab_size = model.spec.vocab_size,
            .num_token_ids = model.runner->num_token_ids(),
            .num_virtual_tokens = num_virtual_tokens(request),
            .max_context = limits.max_context,
            .model_context = model.spec.max_context,
            .max_prompt_tokens = model.spec.two_positions ? std::optional(limits.max_tokens) : std::nullopt,
            .max_beam_width = *options.max_beam_width};
  }

  Arrival arrival_of(GenerationRequest request, const std::shared_ptr<PromptTables::Placed>& table,
                     const std::shared_ptr<EventQueue>& events);
  void note_choices(const EngineOptions& given);

  EngineOptions options;
  std::vector<int32_t> end_tokens;
  LoadedModel model;
  std::optional<Ranks> ranks;
  LoadedModel draft;  // on a back end of its own, for its own scratch memory and graphs
  std::optional<DraftModel> draft_model;
  std::vector<std::string> adapter_names;
  AdapterUse plain;
  std::optional<PromptTables> tables;
  CallbackThread callbacks;
  std::optional<StepLoop> loop;
  std::atomic<uint64_t> seed_counter = entropy();
};

// A prompt table stands where a prompt-tuning adapter would. Its rows have had other values, and so has the cache.
Arrival Engine::State::arrival_of(GenerationRequest request, const std::shared_ptr<PromptTables::Placed>& table,
                                  const std::shared_ptr<EventQueue>& events) {
  const RequestLimits limits = limits_of(request);
  const AdapterUse& adapter = adapter_of(request);
  const uint64_t seed = scramble(seed_counter++);
  if (!table) return take_apart(std::move(request), limits, adapter, seed, events);
  request.cache_salt = format_text("table {} {}", table->serial, request.cache_salt);
  Arrival arrival = take_apart(std::move(request), limits, {adapter.slice_adapter, table->ids}, seed, events);
  arrival.reporting.loan = table;
  arrival.upload_table = [this, table] { tables->upload(*table); };
  return arrival;
}

void Engine::State::note_choices(const EngineOptions& given) {
  const MemoryPlan& plan = model.memory;
  options = given;
  if (options.device == "auto") options.device = plan.device.is_gpu ? "cuda" : "cpu";
  options.dtype = name_of(plan.dtype);
  options.max_context = plan.limits.max_context;
  options.max_batch = plan.limits.max_slices;
  options.max_step_tokens = plan.limits.max_tokens;
  options.kv_tokens = plan.kv_tokens();
  options.page_size = plan.page_size;
  options.draft_tokens = given.draft_tokens.value_or(default_draft_tokens);
  options.max_beam_width = std::min(given.max_beam_width.value_or(max_beam_width), plan.limits.max_slices);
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
  follow_unless_first(options);
  const bool is_alone = options.tp * options.pp == 1;
  if (given_backend && !is_alone) fail("with tp or pp, each rank makes its own back end. Leave it out.");
  if (is_alone) model.backend = given_backend ? std::move(given_backend) : make_backend(options);
  EngineFiles files = open_models(model_folder, options, !options.random_weights);
  if (is_alone) {
    const MemoryPlan plan = plan_memory(files, *model.backend, options);
    if (!plan.fits()) throw Error(plan.shortfall);
    model.load(files.model, plan, options, options.on_load_progress, options.num_token_ids);
  } else {
    state_->ranks.emplace(model_folder, files, options, model);
  }
  const MemoryPlan& plan = model.memory;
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
  state_->note_choices(options);
  state_->tables.emplace(
      *model.backend, model.adapters.virtual_tokens, model.spec.vocab_size,
      options.max_virtual_tokens > 0 ? model.adapters.uses.back().virtual_ids : std::vector<int32_t>());
  loading::announce(model.spec, plan, model.weights.has_kv_scales, options);

  const SpeculationOptions speculation{.ngrams = options.draft == ngram_drafts,
                                       .model = files.draft ? &*state_->draft_model : nullptr,
                                       .max_drafts = *state_->options.draft_tokens,
                                       .max_step_tokens = max_speculative_tokens(plan.device),
                                       .vocab_size = model.spec.vocab_size,
                                       .num_token_ids = num_token_ids};
  state_->loop.emplace(
      is_alone ? *model.runner : state_->ranks->runner(),
      StepLoopOptions{.scheduler = model.scheduler_options(options),
                      .decoder = {speculation, options.mask_patience},
                      .plans_outstanding = options.plans_outstanding.value_or(options.pp > 1       ? options.pp
                                                                              : plan.device.is_gpu ? 2
                                                                                                   : 1),
                      .on_step = options.on_step});
}

Engine::Engine(const std::string& model, const EngineOptions& options) {
  check_options(options);
  follow_unless_first(options);
  const std::filesystem::path folder = loading::fetch(model, {.weights = false}, options);
  read_model_spec(folder, {options.quantize, options.group_size});  // a folder that is no model is reported as such
  std::vector<int32_t> end_tokens = read_generation_config(folder).end_tokens;
  EngineOptions complete = options;
  if (!options.num_token_ids && std::filesystem::exists(folder / "tokenizer.json")) {
    complete.num_token_ids = Tokenizer::load(folder).num_ids();
  }
  state_ = std::move(loading::load_engine(loading::fetch_weights(model, folder, options), complete)->state_);
  std::erase_if(end_tokens, [this](int32_t id) { return id < 0 || id >= spec().vocab_size; });
  state_->end_tokens = std::move(end_tokens);
}

// The last callbacks may still call the engine, so it stays whole until they have run.
Engine::~Engine() {
  if (!state_) return;
  state_->loop->stop();
  state_->callbacks.finish();
}

const ModelConfig& Engine::config() const { return spec(); }

const EngineOptions& Engine::options() const { return state_->options; }

const std::vector<int32_t>& Engine::end_tokens() const { return state_->end_tokens; }

const ModelSpec& Engine::spec() const { return state_->model.spec.whole_model(); }

const MemoryPlan& Engine::memory_plan() const { return state_->model.memory; }

int32_t Engine::max_new_tokens(const GenerationRequest& request) const {
  return tessera::max_new_tokens(request, state_->limits_of(request));
}

void Engine::validate(const GenerationRequest& request) const { check_request(request, state_->limits_of(request)); }

Generation Engine::submit(GenerationRequest request, std::function<void(const Event&)> on_event) {
  const auto generation = detail::GenerationState::make(request.num_choices, std::move(on_event), state_->callbacks,
                                                        [this](RequestId id) { cancel(id); });
  generation->id = submit(std::move(request), generation->queue);
  return Generation(generation);
}

RequestId Engine::submit(GenerationRequest request, const std::shared_ptr<EventQueue>& events) {
  std::vector<GenerationRequest> one;
  one.push_back(std::move(request));
  return submit(std::move(one), events).front();
}

std::vector<RequestId> Engine::submit(std::vector<GenerationRequest> requests,
                                      const std::shared_ptr<EventQueue>& events) {
  if (!events) fail("submit needs an EventQueue, but was given a null pointer. Make one with std::make_shared.");
  for (const GenerationRequest& request : requests) validate(request);
  const auto tables = state_->tables->place(requests);
  std::vector<Arrival> arrivals;
  arrivals.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    arrivals.push_back(state_->arrival_of(std::move(requests[i]), tables[i], events));
  }
  return state_->loop->submit(std::move(arrivals));
}

void Engine::cancel(RequestId request) { state_->loop->cancel(request, std::nullopt); }

void Engine::cancel(RequestId request, int32_t choice) { state_->loop->cancel(request, choice); }

EngineStatistics Engine::statistics() const { return state_->loop->statistics(); }

MemoryCounters Engine::memory() const {
  MemoryCounters total;
  for (const LoadedModel* each : {&state_->model, &state_->draft}) {
    if (!each->backend) continue;
    const MemoryCounters own = each->backend->stream().counters();
    total.host_bytes += own.host_bytes;
    total.pinned_bytes += own.pinned_bytes;
    total.device_bytes += own.device_bytes;
  }
  return total;
}

void Engine::check_health() const {
  state_->loop->check_health();
  if (state_->ranks) state_->ranks->check();
}

}  // namespace tessera
