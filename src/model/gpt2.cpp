// GPT-2: learned positions, layer norms, biases everywhere and a plain MLP.
#include <cmath>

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

ModelSpec read_gpt2(const Settings& config) {
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (config.flag(key).value_or(false)) config.refuse(key, "which is not supported");
  }
  // transformers also takes Llama's spelling of these sizes, and prefers it.
  const auto either = [&](const char* alias, const char* key) { return config.has(alias) ? alias : key; };

  ModelSpec spec{.names = &gpt2_names, .norm = NormKind::layer, .position_table = true};
  spec.qkv_bias = spec.attention_out_bias = spec.mlp_bias = true;
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(50257);
  spec.max_context =
      config.integer(either("max_position_embeddings", "n_positions"), 1, max_model_context).value_or(1024);
  spec.num_layers = config.integer(either("num_hidden_layers", "n_layer"), 1, max_layers).value_or(12);
  spec.width = config.integer(either("hidden_size", "n_embd"), 1, max_width).value_or(768);
  spec.mlp_width = config.integer("n_inner", 1, max_mlp_width).value_or(4 * spec.width);
  const char* heads_key = either("num_attention_heads", "n_head");
  const int32_t num_heads = config.integer(heads_key, 1, max_heads).value_or(12);
  spec.heads = {num_heads, num_heads, divide_width(config, heads_key, spec.width, num_heads)};
  if (config.flag("scale_attn_weights").value_or(true)) {
    spec.attention_scale = static_cast<float>(1 / std::sqrt(spec.heads.size));
  }
  spec.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 0, 1).value_or(1e-5));
  spec.activation = read_activation(config, "activation_function", Activation::gelu_tanh);
  spec.tied_head = config.flag("tie_word_embeddings").value_or(true);
  return spec;
}

}  // namespace tessera
