// The frequencies of rotary position embeddings.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/settings.h"
#include "model/spec.h"

namespace tessera {

// A family's defaults, and its own spellings at the top level of config.json.
struct RopeOptions {
  double theta = 10000;
  std::optional<double> rotated_share;  // of a head; without it, the family rotates whole heads and has no choice
  const char* theta_key = "rope_theta";
  const char* share_key = "partial_rotary_factor";
  const char* layer_type = nullptr;  // the section of rope_parameters to read, if it has sections
  bool reads_scaling = true;
  bool is_phi = false;  // LongRoPE has older names, and the original context is only ever a top-level setting
};

// Reads any spelling of the RoPE settings, for a spec that has its heads and context. A scaling may lengthen the
// context, or set the short one.
Rope read_rope(const Settings& config, const RopeOptions& options, ModelSpec& spec);

// Unscaled, one for each pair of a head's rotated elements.
std::vector<float> rope_frequencies(double theta, int32_t num_rotated);

// Blames `key` if that many elements cannot be rotated.
void check_rotated(const Settings& config, const char* key, int32_t num_rotated);

}  // namespace tessera
