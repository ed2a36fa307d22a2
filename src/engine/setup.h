// Checks the engine's options, and turns them into a back end and a memory plan.
#pragma once

#include <memory>

#include "engine/options.h"
#include "runner/memory_plan.h"

namespace tessera {

// Throws an Error that names the flag whose value is out of range.
void check_options(const EngineOptions& options);

std::unique_ptr<Backend> make_backend(const EngineOptions& options);

// Fills in the device's defaults.
MemoryOptions memory_options(const EngineOptions& options, const ModelSpec& spec, const DeviceInfo& device);

}  // namespace tessera
