// Generates tokens for many requests at once. A thread of its own plans and runs the steps.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/token_constraint.h"
#include "engine/event_queue.h"
#include "engine/options.h"
#include "runner/memory_plan.h"
#include "schedule/beam_search.h"

namespace tessera {

inline constexpr int32_t max_choices = 128;

struct TokenBias {
  int32_t token = 0;
  float bias = 0;  // -100 to 100
};

struct GenerationRequest {
  std::vector<int32_t> prompt;
  std::optional<int32_t> max_tokens;  // for each choice, 0 or more; the end of the context also gives `length`
  float temperature = 1;              // 0 is greedy
  int32_t top_k = 0;                  // 0 or -1 is off
  float top_p = 1;
  std::optional<uint64_t> seed;      // unset: a fresh one
  std::vector<int32_t> stop_tokens;  // the caller includes the model's end tokens, unless they are to be ignored
  std::string cache_salt;            // only requests with equal salts share cached pages

  int32_t num_choices = 1;            // they compute the prompt once, and each has its own random stream
  std::vector<TokenBias> logit_bias;  // those of one token add up
  float presence_penalty = 0;         // -2 to 2; both count only the choice's output tokens
  float frequency_penalty = 0;
  // Set to get log-probabilities of the raw logits, with this many top alternatives: 0 to max_top_logprobs.
  std::optional<int32_t> logprobs;
  std::optional<int32_t> prompt_logprobs;  // the same for the prompt, which then takes nothing from the prefix cache
  std::shared_ptr<const TokenConstraint> constraint;  // optional; `submit` clones it for each choice

  float min_p = 0;  // 0 to 1
  // After each token, top_p becomes its first value if that was `top_p_reset_id`, else max(top_p * decay, top_p_min).
  float top_p_decay = 1;    // above 0, at most 1
  float top_p_min = 1e-6f;  // above 0, at most 1
  std::optional<int32_t> top_p_reset_id;
  float repetition_penalty = 1;                 // above 0; counts the prompt and the output
  std::vector<float> embedding_bias;            // empty, or a finite value for each id of the model
  int32_t min_tokens = 0;                       // no stop token is drawn, and no stop sequence counts, before this many
  int32_t no_repeat_ngram_size = 0;             // 0 is off
  std::vector<std::vector<int32_t>> bad_words;  // none is empty
  std::vector<std::vector<int32_t>> stop_sequences;  // matched against the output alone, and delivered like any tokens

  // Above 1, the choices are the best `num_choices` hypotheses of a beam search, best first, and their events come when
  // it ends. Nothing is drawn, so the temperature, top_k, top_p, min_p and seed play no part.
  int32_t beam_width = 1;
  float length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::heuristic;
  float beam_diversity = 0;

  // The caller's guess at how the answer begins. It is checked, never trusted.
  std::vector<int32_t> draft_tokens;
  std::vector<float> draft_logits;                  // empty, or [draft_tokens][ids of the model]: those of the guesser
  std::optional<float> draft_acceptance_threshold;  // 0 to 1; without logits, the guesser counts as certain

  // The name of one of the engine's adapters, or empty. With a prompt-tuning adapter, the prompt's ids from the
  // vocabulary size on are its virtual tokens; a prompt that has none gets them all in front.
  std::string adapter;

  // Raw logits in the events. Each row is copied to the host, so these are slow.
  bool context_logits = false;  // the prompt then takes nothing from the prefix cache
  bool generation_logits = false;
};

// Throws an Error that names the first option out of its range. It needs no model, so it looks at no token id.
void check_ranges(const GenerationRequest& request);

// As of the newest event delivered, or later. Each choice of a request counts as waiting or running.
struct EngineStatistics {
  int32_t num_waiting = 0;
  int32_t num_running = 0;
  int32_t num_used_pages = 0;  // by sequences and unfinished steps; pages that only the prefix cache holds are free
  int64_t num_steps = 0;
  int64_t num_computed_tokens = 0;
  int64_t num_cached_tokens = 0;  // prompt tokens found in the prefix cache
  int64_t num_generated_tokens = 0;
  int64_t num_preemptions = 0;
  int64_t num_prompt_tokens = 0;  // of requests that have begun to run, cached or not
  int64_t num_draft_tokens = 0;   // checked
  int64_t num_accepted_draft_tokens = 0;
  // Unset while no request is open. Otherwise when the last step finished or, if later, when the idle engine got work.
  std::optional<std::chrono::steady_clock::time_point> last_progress;
};

// The plan that an Engine would follow, from config.json alone. One that does not fit is returned, and says why.
MemoryPlan plan_memory(const std::filesystem::path& model_folder, const EngineOptions& options);

// Every method may be called from any thread.
class Engine {
 public:
  // Loads the model. Bad options and a model that does not fit throw an Error before any weight is read. A
  // `given_backend` takes the place of the one that the options name.
  Engine(const std::filesystem::path& model_folder, const EngineOptions& options,
         std::unique_ptr<Backend> given_backend = nullptr);
  // Open requests finish as cancelled.
  ~Engine();

  const ModelSpec& spec() const;
  // `limits.max_context` is the context in use, which front ends announce.
  const MemoryPlan& memory_plan() const;

  // Whether the checkpoint has scales for an fp8 cache. If not, they are 1.
  bool has_kv_scales() const;

  // The most tokens that a choice of the request can have: its `max_tokens`, or what the context leaves.
  int32_t max_new_tokens(const GenerationRequest& request) const;
  // Throws the Error with which `submit` would refuse the request.
  void validate(const GenerationRequest& request) const;

  // The request's events go to `events`. Ids count up from 1. Throws an Error if the device has failed.
  RequestId submit(GenerationRequest request, const std::shared_ptr<EventQueue>& events);
  // Submits all of them or none. The scheduler receives them together, so they share a step if they fit in one.
  std::vector<RequestId> submit(std::vector<GenerationRequest> requests, const std::shared_ptr<EventQueue>& events);

  // Tokens already on their way still arrive before the last event. Does nothing to a request that has finished.
  void cancel(RequestId request);
  // The same for one choice. The others go on.
  void cancel(RequestId request, int32_t choice);

  EngineStatistics statistics() const;

  // Throws an Error if the device has failed, which tells the error events of that from those of one bad request.
  void check_health() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
