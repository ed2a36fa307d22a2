#include "model/family.h"

#include <cmath>

#include "base/format.h"

namespace tessera {

int32_t divide_width(const Settings& config, const char* heads_key, int32_t width, int32_t num_heads) {
  if (width % num_heads != 0 || width / num_heads > max_head_size) {
    config.refuse(heads_key, format_text("but the heads must divide the width of {} evenly, with at most {} each",
                                         width, max_head_size));
  }
  return width / num_heads;
}

Activation read_activation(const Settings& config, const char* key, Activation fallback) {
  const std::optional<std::string> name = config.text(key);
  if (!name) return fallback;
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  if (name == "gelu") return Activation::gelu_erf;
  config.refuse(key, "but only silu, swish, gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are supported");
}

void set_heads(const Settings& config, const char* kv_key, Heads heads, ModelSpec& spec) {
  if (heads.num_query % heads.num_kv != 0) {
    config.refuse(kv_key, format_text("but it must divide the {} attention heads", heads.num_query));
  }
  spec.heads = heads;
  spec.attention_scale = static_cast<float>(1 / std::sqrt(heads.size));
}

void require_flags(const Settings& config, std::initializer_list<const char*> keys, bool value) {
  for (const char* key : keys) {
    if (config.flag(key).value_or(value) != value) config.refuse(key, "which is not supported");
  }
}

int32_t read_window(const Settings& config, int32_t fallback) {
  const char* key = "sliding_window";
  return config.integer(key, 1, max_model_context).value_or(config.mentions(key) ? 0 : fallback);
}

std::vector<bool> set_windows(const Settings& config, int32_t window, ModelSpec& spec,
                              const std::function<bool(int32_t layer)>& slides) {
  const char* key = "layer_types";
  const std::vector<std::string> types = config.texts(key);
  for (const std::string& type : types) {
    if (type == "sliding_attention" && window == 0) {
      config.refuse(key, "but this model has no window for its sliding_attention layers");
    }
    if (type != "sliding_attention" && type != "full_attention") {
      config.refuse(key, format_text("but layers of type {:?} are not supported", type));
    }
  }
  if (!types.empty() && std::ssize(types) < spec.num_layers) {
    config.refuse(key, format_text("but the model has {} layers", spec.num_layers));
  }

  std::vector<bool> sliding(spec.num_layers);
  spec.layers.resize(spec.num_layers);
  for (int32_t index = 0; index < spec.num_layers; ++index) {
    sliding[index] = types.empty() ? !slides || slides(index) : types[index] == "sliding_attention";
    if (sliding[index] && window < spec.max_context) spec.layers[index].window = window;
  }
  return sliding;
}

}  // namespace tessera
