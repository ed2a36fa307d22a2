// GLM-4 as transformers has it: Llama with interleaved RoPE on half of each head. The models of April 2025, glm4, also
// norm what each block adds.
#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames glm_names = [] {
  TensorNames names = llama_names;
  names.attention_out_norm = "post_self_attn_layernorm";
  names.mlp_in = {"mlp.gate_up_proj"};
  names.mlp_out_norm = "post_mlp_layernorm";
  return names;
}();

}  // namespace

ModelSpec read_glm(const Settings& config) {
  ModelSpec spec = read_llama_like(config, {.vocab_size = 151552,
                                            .max_context = 131072,
                                            .num_layers = 40,
                                            .mlp_width = 13696,
                                            .num_kv_heads = 2,
                                            .head_size = 128,
                                            .norm_epsilon = 1.5625e-7,
                                            .rope = {.rotated_share = 0.5}});
  spec.names = &glm_names;
  spec.qkv_bias = config.flag("attention_bias").value_or(true);
  spec.pair_distance = 1;
  return spec;
}

ModelSpec read_glm4(const Settings& config) {
  ModelSpec spec = read_glm(config);
  spec.output_norms = true;
  return spec;
}

}  // namespace tessera
