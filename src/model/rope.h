// The frequencies of rotary position embeddings.
#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/settings.h"

namespace tessera {

// One frequency for each pair of a head's elements, from any spelling of the RoPE settings.
std::vector<float> read_rope_frequencies(const Settings& config, int32_t head_size, int32_t max_context);

}  // namespace tessera
