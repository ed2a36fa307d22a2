// A model, or one rank's shard of it, on its back end and ready to run.
#pragma once

#include <memory>
#include <optional>

#include "engine/setup.h"
#include "ops/collectives.h"
#include "runner/runner.h"
#include "schedule/scheduler.h"

namespace tessera {

// Each member uses those before it, but that NCCL must outlive the back end's graphs.
struct LoadedModel {
  void load(const ModelFiles& files, const MemoryPlan& plan, const EngineOptions& options, const Progress& progress,
            std::optional<int32_t> num_token_ids) {
    spec = files.spec;
    memory = plan;
    weights = files.checkpoint ? load_weights(*files.checkpoint, *backend, plan.dtype, progress)
                               : random_weights(spec, *backend, plan.dtype);
    if (!files.adapters.empty()) adapters = load_adapters(spec, files.adapters, *backend, plan.dtype);
    runner.emplace(*backend, spec, weights, memory,
                   RunnerOptions{.num_token_ids = num_token_ids,
                                 .graphs = options.cuda_graphs,
                                 .adapters = &adapters,
                                 .collectives = collectives.get()});
  }

  SchedulerOptions scheduler_options(const EngineOptions& options) const {
    return {.limits = memory.limits,
            .layout = memory.layout(),
            .num_pages = memory.num_pages,
            .prefix_cache = options.prefix_cache && !spec.two_positions,
            .short_context = spec.short_context,
            .two_positions = spec.two_positions,
            .num_stages = spec.world.pp};
  }

  std::unique_ptr<Collectives> collectives;  // null in a single process
  std::unique_ptr<Backend> backend;
  ModelSpec spec;
  MemoryPlan memory;
  Weights weights;
  Adapters adapters;
  std::optional<Runner> runner;
};

}  // namespace tessera
