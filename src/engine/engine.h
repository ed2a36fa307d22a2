// The engine as Tessera's own front ends see it: the public class, and the inner types that it names.
#pragma once

#include <filesystem>

#include "runner/memory_plan.h"
#include "schedule/beam_search.h"
#include "tessera/engine.h"

namespace tessera {

// Throws an Error that names the first option out of its range. It needs no model, so it looks at no token id.
void check_ranges(const GenerationRequest& request);

// The plan that an Engine would follow, from config.json alone. One that does not fit is returned, and says why.
MemoryPlan plan_memory(const std::filesystem::path& model_folder, const EngineOptions& options);

}  // namespace tessera
