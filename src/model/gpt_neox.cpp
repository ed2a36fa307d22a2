// GPT-NeoX and Pythia: attention and the MLP side by side, each behind a layer norm, and RoPE on the start of each
// head.
#include "model/family.h"

namespace tessera {
namespace {

// As transformers holds the model in memory.
constexpr TensorNames renamed_names{
    .head = "lm_head",
    .prefix = "gpt_neox.",
    .token_table = "embed_in",
    .final_norm = "final_layer_norm",
    .layers = "layers",
    .attention_norm = "input_layernorm",
    .qkv = {"attention.query_key_value"},
    .attention_out = "attention.dense",
    .mlp_norm = "post_attention_layernorm",
    .mlp_in = {"mlp.dense_h_to_4h"},
    .mlp_out = "mlp.dense_4h_to_h",
    .interleaved_qkv = true,
    .ignored_suffixes = {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"},
    .mark = "lm_head.",
};

constexpr TensorNames neox_names = [] {
  TensorNames names = renamed_names;
  names.head = "embed_out";
  names.alternative = &renamed_names;
  return names;
}();

}  // namespace

ModelSpec read_gpt_neox(const Settings& config) {
  ModelSpec spec{.names = &neox_names, .norm = NormKind::layer, .mlp_bias = true};
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(50432);
  spec.max_context = config.integer("max_position_embeddings", 1, max_model_context).value_or(2048);
  spec.num_layers = config.integer("num_hidden_layers", 1, max_layers).value_or(44);
  spec.width = config.integer("hidden_size", 1, max_width).value_or(6144);
  spec.mlp_width = config.integer("intermediate_size", 1, max_mlp_width).value_or(24576);
  const char* heads_key = "num_attention_heads";
  const int32_t num_heads = config.integer(heads_key, 1, max_heads).value_or(64);
  set_heads(config, heads_key, {num_heads, num_heads, divide_width(config, heads_key, spec.width, num_heads)}, spec);
  spec.norm_epsilon = static_cast<float>(config.number("layer_norm_eps", 0, 1).value_or(1e-5));
  spec.activation = read_activation(config, "hidden_act", Activation::gelu_erf);
  spec.parallel = config.flag("use_parallel_residual").value_or(true);
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(true);
  spec.tied_head = config.flag("tie_word_embeddings").value_or(false);
  spec.rope =
      read_rope(config, {.rotated_share = 0.25, .theta_key = "rotary_emb_base", .share_key = "rotary_pct"}, spec);
  return spec;
}

}  // namespace tessera
