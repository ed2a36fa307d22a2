// Qwen2 and Qwen2.5 are Llama with biases on queries, keys and values. Dense Qwen3 has an RMS norm on each query and
// key head instead.
#include "model/family.h"

namespace tessera {
namespace {

ModelSpec read_qwen(const Settings& config, int32_t head_size) {
  ModelSpec spec = read_llama_like(
      config,
      {.vocab_size = 151936, .max_context = 32768, .mlp_width = 22016, .num_kv_heads = 32, .head_size = head_size});
  if (config.flag("use_sliding_window").value_or(false)) {
    const int32_t first_sliding = config.integer("max_window_layers", 0, max_layers).value_or(28);
    set_windows(config, read_window(config, 4096), spec, [&](int32_t layer) { return layer >= first_sliding; });
  }
  return spec;
}

}  // namespace

ModelSpec read_qwen2(const Settings& config) {
  ModelSpec spec = read_qwen(config, 0);
  spec.qkv_bias = true;
  return spec;
}

ModelSpec read_qwen3(const Settings& config) {
  ModelSpec spec = read_qwen(config, 128);
  spec.head_norms = true;
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(false);
  return spec;
}

}  // namespace tessera
