// Generates tokens for many requests at once. A thread of its own plans and runs the steps.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/events.h"
#include "tessera/generation.h"
#include "tessera/model_config.h"
#include "tessera/options.h"
#include "tessera/request.h"
#include "tessera/stream.h"

namespace tessera {

class Backend;
struct MemoryPlan;
struct ModelSpec;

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

// Every method may be called from any thread.
class Engine {
 public:
  // Loads a folder, or a Hugging Face id, org/name[@revision], which is downloaded if need be. Bad options and a model
  // that does not fit throw an Error before any weight is read.
  explicit Engine(const std::string& model, const EngineOptions& options = {});
  // Open requests finish as cancelled, and their callbacks are told. It must not run in one of those.
  ~Engine();

  const ModelConfig& config() const;
  // Those given, with the device, the dtype and every size as they were chosen.
  const EngineOptions& options() const;
  // The ids with which the checkpoint ends an answer.
  const std::vector<int32_t>& end_tokens() const;

  // The most tokens that a choice of the request can have: its `max_tokens`, or what the context leaves.
  int32_t max_new_tokens(const GenerationRequest& request) const;
  // Throws the Error with which `submit` would refuse the request.
  void validate(const GenerationRequest& request) const;

  // Each `submit` throws an Error for a bad request, or if the device has failed. It waits only if a `prompt_table`
  // needs rows that running requests hold.

  // `on_event` is given each event, on a thread that runs all the engine's callbacks in turn. It may submit and cancel.
  // If it throws, the request is cancelled and `Generation::wait` throws the same.
  [[nodiscard]] Generation submit(GenerationRequest request, std::function<void(const Event&)> on_event = {});
  // The request's events go to `events`, which many requests may share. Ids count up from 1.
  RequestId submit(GenerationRequest request, const std::shared_ptr<EventQueue>& events);
  // Submits all of them or none. The scheduler receives them together, so they share a step if they fit in one.
  std::vector<RequestId> submit(std::vector<GenerationRequest> requests, const std::shared_ptr<EventQueue>& events);

  // Tokens already on their way still arrive before the last event. Does nothing to a request that has finished.
  void cancel(RequestId request);
  // The same for one choice. The others go on.
  void cancel(RequestId request, int32_t choice);

  EngineStatistics statistics() const;
  // What the weights, the workspace and the KV cache take, in this process.
  MemoryCounters memory() const;

  // Throws an Error if the device has failed, which tells the error events of that from those of one bad request.
  void check_health() const;

  // The rest serves Tessera's own front ends. Its types are not installed, and it is no part of the API.

  // Downloads nothing, and reads no tokenizer or end tokens. A back end, unless null, replaces that of the options.
  Engine(const std::filesystem::path& model_folder, const EngineOptions& options,
         std::unique_ptr<Backend> given_backend);
  const ModelSpec& spec() const;
  const MemoryPlan& memory_plan() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
