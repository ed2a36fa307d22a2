// GPT-2: learned positions, layer norms, biases everywhere and a plain MLP.
#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames gpt2_names{
    .head = "lm_head",
    .prefix = "transformer.",
    .token_table = "wte",
    .position_table = "wpe",
    .final_norm = "ln_f",
    .layers = "h",
    .attention_norm = "ln_1",
    .qkv = {"attn.c_attn"},
    .attention_out = "attn.c_proj",
    .mlp_norm = "ln_2",
    .mlp_in = {"mlp.c_fc"},
    .mlp_out = "mlp.c_proj",
    .transposed = true,
    .ignored_suffixes = {".attn.bias", ".attn.masked_bias"},
};

}  // namespace

ModelSpec read_gpt2_like(const Settings& config, const Gpt2Defaults& defaults) {
  // transformers also takes Llama's spelling of these sizes, and prefers it.
  const auto either = [&](const char* alias, const char* key) { return config.has(alias) ? alias : key; };

  ModelSpec spec{.norm = NormKind::layer};
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(defaults.vocab_size);
  spec.max_context = config.integer(either("max_position_embeddings", "n_positions"), 1, max_model_context)
                         .value_or(defaults.max_context);
  spec.num_layers = config.integer(either("num_hidden_layers", "n_layer"), 1, max_layers).value_or(defaults.num_layers);
  spec.width = config.integer(either("hidden_size", "n_embd"), 1, max_width).value_or(defaults.width);
  spec.mlp_width = config.integer("n_inner", 1, max_mlp_width).value_or(4 * spec.width);
  const char* heads_key = either("num_attention_heads", "n_head");
  const int32_t num_heads = config.integer(heads_key, 1, max_heads).value_or(defaults.num_heads);
  set_heads(config, heads_key, {num_heads, num_heads, divide_width(config, heads_key, spec.width, num_heads)}, spec);
  spec.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 0, 1).value_or(1e-5));
  spec.activation = read_activation(config, "activation_function", Activation::gelu_tanh);
  spec.tied_head = config.flag("tie_word_embeddings").value_or(defaults.tied_head);
  return spec;
}

ModelSpec read_gpt2(const Settings& config) {
  require_flags(config, {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}, false);
  ModelSpec spec = read_gpt2_like(
      config,
      {.vocab_size = 50257, .max_context = 1024, .num_layers = 12, .width = 768, .num_heads = 12, .tied_head = true});
  spec.names = &gpt2_names;
  spec.position_table = true;
  spec.qkv_bias = spec.attention_out_bias = spec.mlp_bias = true;
  if (!config.flag("scale_attn_weights").value_or(true)) spec.attention_scale = 1;
  return spec;
}

}  // namespace tessera
