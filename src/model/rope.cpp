// Each step rounds to fp32 where transformers does, since an angle multiplies any difference by the position. PyTorch
// computes number / tensor as (1 / tensor) * number.
#include "model/rope.h"

#include <cmath>
#include <numbers>

#include "model/family.h"

namespace tessera {
namespace {

double read_factor(const Settings& rope, const char* key) {
  const std::optional<double> factor = rope.number(key, 1e-6, 1e6);
  if (!factor) rope.refuse(key, "which llama3 scaling needs");
  return *factor;
}

// Slows long wavelengths by `factor`, keeps short ones, and blends those between.
void scale_as_llama3(const Settings& config, const Settings& rope, int32_t max_context,
                     std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(read_factor(rope, "factor"));
  const double low = read_factor(rope, "low_freq_factor");
  const double high = read_factor(rope, "high_freq_factor");
  if (high < low) rope.refuse("high_freq_factor", "but it must be at least low_freq_factor");
  const char* context_key = "original_max_position_embeddings";
  const int32_t context =
      (config.has(context_key) ? config : rope).integer(context_key, 1, max_model_context).value_or(max_context);

  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
    if (wavelength < static_cast<float>(context / high)) continue;
    if (wavelength > static_cast<float>(context / low) || high == low) {
      frequency /= factor;
    } else {
      const float turns = 1 / wavelength * static_cast<float>(context);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

}  // namespace

std::vector<float> read_rope_frequencies(const Settings& config, int32_t head_size, int32_t max_context) {
  // rope_scaling is the old spelling, and also how users override rope_parameters: it wins, but theta survives.
  const std::optional<Settings> scaling = config.section("rope_scaling");
  const std::optional<Settings> parameters = config.section("rope_parameters");
  double theta = 10000;
  for (const std::optional<Settings>& place : {std::optional(config), parameters, scaling}) {
    if (!place) continue;
    theta = place->number("rope_theta", 1, 1e18).value_or(theta);
    if (place->number("partial_rotary_factor", 0, 1).value_or(1) != 1) {
      place->refuse("partial_rotary_factor", "but rotating only part of a head is not supported");
    }
  }

  std::vector<float> frequencies(head_size / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(head_size);
    frequencies[i] = 1 / static_cast<float>(std::pow(double{static_cast<float>(theta)}, double{exponent}));
  }

  if (const std::optional<Settings>& rope = scaling ? scaling : parameters) {
    if (rope->has("full_attention"))
      rope->refuse("full_attention", "but RoPE settings by layer type are not supported");
    const char* type_key = rope->has("rope_type") ? "rope_type" : "type";
    const std::string type = rope->text(type_key).value_or("default");
    if (type == "llama3") {
      scale_as_llama3(config, *rope, max_context, frequencies);
    } else if (type != "default") {
      rope->refuse(type_key, "but only the RoPE types default and llama3 are supported");
    }
  }
  return frequencies;
}

}  // namespace tessera
