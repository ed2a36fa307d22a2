// Llama 2 and 3, and models that share their model_type, such as SmolLM.
#include "model/family.h"

namespace tessera {
namespace {

Heads read_heads(const Settings& config, const LlamaDefaults& defaults, int32_t width) {
  Heads heads;
  heads.num_query = config.integer("num_attention_heads", 1, max_heads).value_or(defaults.num_heads);

  // A null asks for one for each query head, whatever the family's default.
  const bool defaulted = defaults.num_kv_heads != 0 && !config.mentions("num_key_value_heads");
  heads.num_kv =
      config.integer("num_key_value_heads", 1, max_heads).value_or(defaulted ? defaults.num_kv_heads : heads.num_query);

  heads.size = config.integer("head_dim", 1, max_head_size).value_or(defaults.head_size);
  if (heads.size == 0) heads.size = divide_width(config, "num_attention_heads", width, heads.num_query);
  return heads;
}

}  // namespace

ModelSpec read_llama_like(const Settings& config, const LlamaDefaults& defaults) {
  ModelSpec spec{.names = &llama_names, .norm = NormKind::rms, .gated_mlp = true};
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(defaults.vocab_size);
  spec.max_context = config.integer("max_position_embeddings", 1, max_model_context).value_or(defaults.max_context);
  spec.num_layers = config.integer("num_hidden_layers", 1, max_layers).value_or(defaults.num_layers);
  spec.width = config.integer("hidden_size", 1, max_width).value_or(defaults.width);
  spec.mlp_width = config.integer("intermediate_size", 1, max_mlp_width).value_or(defaults.mlp_width);
  set_heads(config, "num_key_value_heads", read_heads(config, defaults, spec.width), spec);
  spec.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 0, 1).value_or(defaults.norm_epsilon));
  spec.activation = read_activation(config, "hidden_act", Activation::silu);
  spec.tied_head = config.flag("tie_word_embeddings").value_or(defaults.tied_head);
  spec.rope = read_rope(config, defaults.rope, spec);
  return spec;
}

ModelSpec read_llama(const Settings& config) {
  ModelSpec spec = read_llama_like(config, {.vocab_size = 32000, .max_context = 2048, .mlp_width = 11008});
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(false);
  spec.mlp_bias = config.flag("mlp_bias").value_or(false);
  if (const int32_t window = read_window(config, 0); window != 0 && window < spec.max_context) {
    config.refuse("sliding_window", R"(but Llama has no window. If this model has one, its model_type is "mistral".)");
  }
  return spec;
}

}  // namespace tessera
