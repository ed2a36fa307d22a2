// Generates tokens for many requests at once. A thread of its own plans and runs the steps.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/event_queue.h"
#include "engine/options.h"
#include "runner/memory_plan.h"

namespace tessera {

struct GenerationRequest {
  std::vector<int32_t> prompt;
  std::optional<int32_t> max_tokens;  // to generate; the end of the context also finishes with `length`
  float temperature = 1;              // 0 is greedy
  int32_t top_k = 0;                  // 0 or -1 is off
  float top_p = 1;
  std::optional<uint64_t> seed;      // unset: a fresh one
  std::vector<int32_t> stop_tokens;  // the caller includes the model's end tokens, unless they are to be ignored
  std::string cache_salt;            // only requests with equal salts share cached pages
};

// As of the newest event delivered, or later.
struct EngineStatistics {
  int32_t num_waiting = 0;
  int32_t num_running = 0;
  int32_t num_used_pages = 0;  // by sequences and unfinished steps; pages that only the prefix cache holds are free
  int64_t num_steps = 0;
  int64_t num_computed_tokens = 0;
  int64_t num_cached_tokens = 0;  // prompt tokens found in the prefix cache
  int64_t num_generated_tokens = 0;
  int64_t num_preemptions = 0;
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

  // Throws the Error with which `submit` would refuse the request.
  void validate(const GenerationRequest& request) const;

  // The request's events go to `events`. Ids count up from 1. Throws an Error if the device has failed.
  RequestId submit(GenerationRequest request, const std::shared_ptr<EventQueue>& events);
  // Submits all of them or none. The scheduler receives them together, so they share a step if they fit in one.
  std::vector<RequestId> submit(std::vector<GenerationRequest> requests, const std::shared_ptr<EventQueue>& events);

  // Tokens already on their way still arrive before the last event. Does nothing to a request that has finished.
  void cancel(RequestId request);

  EngineStatistics statistics() const;

  // Throws an Error if the device has failed, which tells the error events of that from those of one bad request.
  void check_health() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
