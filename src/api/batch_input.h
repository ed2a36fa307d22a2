// Reads a batch's tensors as the engine's requests.
#pragma once

#include <vector>

#include "tessera/generate.h"

namespace tessera {

// One for each row, valid for this engine. Throws an Error that names the tensor or the row at fault.
std::vector<GenerationRequest> requests_of(const GenerationInput& input, const Engine& engine);

}  // namespace tessera
