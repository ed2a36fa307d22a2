// Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.
#include "model/family.h"

namespace tessera {

void refuse_qwen_window(const Settings& config, const ModelSpec& spec) {
  // Where layer_types is given it decides, and is checked for every family.
  if (!config.flag("use_sliding_window").value_or(false) || config.has("layer_types")) return;
  if (config.mentions("sliding_window") && !config.has("sliding_window")) return;
  const int32_t window = config.integer("sliding_window", 1, max_model_context).value_or(4096);
  const int32_t first_windowed_layer = config.integer("max_window_layers", 0, max_layers).value_or(28);
  if (window < spec.max_context && first_windowed_layer < spec.num_layers) {
    config.refuse("use_sliding_window", "but sliding-window attention is not supported");
  }
}

ModelSpec read_qwen2(const Settings& config) {
  ModelSpec spec =
      read_llama_like(config, {.vocab_size = 151936, .max_context = 32768, .mlp_width = 22016, .num_kv_heads = 32});
  spec.qkv_bias = true;
  refuse_qwen_window(config, spec);
  return spec;
}

}  // namespace tessera
