// Each step rounds to fp32 where transformers does, since an angle multiplies any difference by the position. PyTorch
// computes number / tensor as (1 / tensor) * number.
#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/format.h"
#include "model/family.h"

namespace tessera {
namespace {

constexpr double least_factor = 1e-6;
constexpr double most_factor = 1e6;

// The reciprocals of the unscaled frequencies.
std::vector<float> powers_of(double theta, int32_t num_rotated) {
  std::vector<float> powers(num_rotated / 2);
  for (size_t i = 0; i < powers.size(); ++i) {
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(num_rotated);
    powers[i] = static_cast<float>(std::pow(double{static_cast<float>(theta)}, double{exponent}));
  }
  return powers;
}

double read_factor(const Settings& rope, const char* key) {
  const std::optional<double> factor = rope.number(key, least_factor, most_factor);
  if (!factor) rope.refuse(key, "which this type of RoPE needs");
  return *factor;
}

// What the scalings start from.
struct Unscaled {
  double theta = 0;
  int32_t num_rotated = 0;
  int32_t context = 0;  // before scaling
};

// Slows long wavelengths by `factor`, keeps short ones, and blends those between.
void scale_as_llama3(const Settings& rope, int32_t context, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(read_factor(rope, "factor"));
  const double low = read_factor(rope, "low_freq_factor");
  const double high = read_factor(rope, "high_freq_factor");
  if (high < low) rope.refuse("high_freq_factor", "but it must be at least low_freq_factor");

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

double read_magnitude(const Settings& rope, double fallback) {
  return rope.number("attention_factor", least_factor, most_factor).value_or(fallback);
}

// Slows the pairs that turn fewer than beta_slow times in the original context, keeps those that turn more than
// beta_fast times, and blends those between (arXiv 2309.00071).
Rope scale_as_yarn(const Settings& rope, const Unscaled& base, double factor) {
  const auto unless_zero = [&](const char* key, double fallback) {
    const double value = rope.number(key, 0, most_factor).value_or(0);
    return value == 0 ? fallback : value;
  };
  const auto pair_with = [&](double turns) {
    return base.num_rotated * std::log(base.context / (turns * 2 * std::numbers::pi)) / (2 * std::log(base.theta));
  };
  double low = pair_with(unless_zero("beta_fast", 32));
  double high = pair_with(unless_zero("beta_slow", 1));
  if (rope.flag("truncate").value_or(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, base.num_rotated - 1.0);
  if (low == high) high += 0.001;

  Rope scaled{.frequencies = powers_of(base.theta, base.num_rotated)};
  for (size_t i = 0; i < scaled.frequencies.size(); ++i) {
    const float power = scaled.frequencies[i];
    const float ramp = (static_cast<float>(i) - static_cast<float>(low)) / static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0f, 1.0f);
    scaled.frequencies[i] = 1 / (static_cast<float>(factor) * power) * (1 - kept) + 1 / power * kept;
  }

  const auto growth = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double own = unless_zero("mscale", 0);
  const double all = unless_zero("mscale_all_dim", 0);
  scaled.magnitude =
      static_cast<float>(read_magnitude(rope, own != 0 && all != 0 ? growth(own) / growth(all) : growth(1)));
  return scaled;
}

// Each pair has a factor of its own, from one list for short sequences and another for long ones (arXiv 2402.13753).
Rope scale_as_longrope(const Settings& rope, const Unscaled& base, double factor) {
  for (const char* key : {"short_mscale", "long_mscale"}) {
    if (rope.has(key)) rope.refuse(key, "which is not supported");
  }
  const auto scale_by = [&](const char* key) {
    std::vector<float> values = powers_of(base.theta, base.num_rotated);
    const std::vector<double> factors = rope.numbers(key, least_factor, most_factor);
    if (factors.size() != values.size()) {
      rope.refuse(key, format_text("but LongRoPE needs a list of {} factors", values.size()));
    }
    for (size_t i = 0; i < values.size(); ++i) values[i] = 1 / (static_cast<float>(factors[i]) * values[i]);
    return values;
  };
  const double magnitude = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(base.context));
  return {scale_by("short_factor"), scale_by("long_factor"), static_cast<float>(read_magnitude(rope, magnitude))};
}

std::optional<Settings> read_parameters(const Settings& config, const char* layer_type) {
  const std::optional<Settings> parameters = config.section("rope_parameters");
  if (!parameters) return {};
  for (const std::string& key : parameters->keys()) {
    const bool is_layer_type = key == "full_attention" || key == "sliding_attention";
    if (is_layer_type != (layer_type != nullptr)) {
      parameters->refuse(key.c_str(), is_layer_type ? "but this family has no RoPE settings by layer type"
                                                    : "but this family's RoPE settings go by layer type");
    }
  }
  return layer_type != nullptr ? parameters->section(layer_type) : parameters;
}

}  // namespace

std::vector<float> rope_frequencies(double theta, int32_t num_rotated) {
  std::vector<float> frequencies = powers_of(theta, num_rotated);
  for (float& frequency : frequencies) frequency = 1 / frequency;
  return frequencies;
}

void check_rotated(const Settings& config, const char* key, int32_t num_rotated) {
  if (num_rotated == 0 || num_rotated % 2 != 0) {
    config.refuse(key, format_text("but RoPE rotates pairs, and would have {} elements of a head", num_rotated));
  }
}

Rope read_rope(const Settings& config, const RopeOptions& options, ModelSpec& spec) {
  // rope_scaling is the old spelling, and also how users override rope_parameters: it wins, but theta survives.
  const std::optional<Settings> scaling = options.reads_scaling ? config.section("rope_scaling") : std::nullopt;
  const std::optional<Settings> parameters = read_parameters(config, options.layer_type);
  Unscaled base{.theta = options.theta};
  double share = options.rotated_share.value_or(1);
  const auto read_base = [&](const Settings& place, const char* theta_key, const char* share_key) {
    base.theta = place.number(theta_key, 1.001, 1e18).value_or(base.theta);
    share = place.number(share_key, 0, 1).value_or(share);
    if (share != 1 && !options.rotated_share) place.refuse(share_key, "but this family rotates whole heads");
  };
  read_base(config, options.theta_key, options.share_key);
  for (const std::optional<Settings>& place : {parameters, scaling}) {
    if (place) read_base(*place, "rope_theta", "partial_rotary_factor");
  }
  base.num_rotated = static_cast<int32_t>(spec.heads.size * share);
  const char* size_key = config.has("head_dim") ? "head_dim" : "num_attention_heads";
  check_rotated(config, share != 1 ? options.share_key : size_key, base.num_rotated);

  Rope plain{.frequencies = rope_frequencies(base.theta, base.num_rotated)};
  const std::optional<Settings>& rope = scaling ? scaling : parameters;
  if (!rope) return plain;
  const char* type_key = rope->has("rope_type") ? "rope_type" : "type";
  std::string type = rope->text(type_key).value_or("default");
  if (options.is_phi && (type == "su" || type == "yarn")) type = "longrope";
  if (type == "default") return plain;

  const char* context_key = "original_max_position_embeddings";
  base.context = (config.has(context_key) || options.is_phi ? config : *rope)
                     .integer(context_key, 2, max_model_context)
                     .value_or(options.is_phi ? 4096 : std::max(spec.max_context, 2));
  const double factor =
      rope->number("factor", least_factor, most_factor).value_or(static_cast<double>(spec.max_context) / base.context);
  if (type == "yarn") {
    // Those who turn YaRN on seldom raise max_position_embeddings to the context that it is for.
    spec.max_context =
        static_cast<int32_t>(std::clamp<double>(factor * base.context, spec.max_context, max_model_context));
    Rope scaled = scale_as_yarn(*rope, base, factor);
    const double extra = rope->number("attn_factor", least_factor, most_factor).value_or(1);
    if (extra != 1 && !rope->has("attention_factor")) {
      spec.notice =
          format_text("{} is ignored, as in transformers. To apply it, put attention_factor = {:.4f} beside it",
                      rope->describe("attn_factor"), extra * scaled.magnitude);
    }
    return scaled;
  }
  if (type == "longrope") {
    spec.short_context = base.context;
    return scale_as_longrope(*rope, base, factor);
  }
  if (type == "llama3") {
    scale_as_llama3(*rope, base.context, plain.frequencies);
  } else if (type == "linear") {
    const auto divisor = static_cast<float>(read_factor(*rope, "factor"));
    for (float& frequency : plain.frequencies) frequency /= divisor;
  } else {
    rope->refuse(type_key, "but only the RoPE types default, linear, llama3, longrope and yarn are supported");
  }
  return plain;
}

}  // namespace tessera
