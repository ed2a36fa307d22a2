// Dense Qwen3: Llama with an RMS norm on each query and key head.
#include "model/family.h"

namespace tessera {

ModelSpec read_qwen3(const Settings& config) {
  ModelSpec spec = read_llama_like(
      config, {.vocab_size = 151936, .max_context = 32768, .mlp_width = 22016, .num_kv_heads = 32, .head_size = 128});
  spec.head_norms = true;
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(false);
  refuse_qwen_window(config, spec);
  return spec;
}

}  // namespace tessera
