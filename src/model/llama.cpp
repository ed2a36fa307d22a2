// Llama 2 and 3, and models that share their model_type, such as SmolLM.
#include <cmath>

#include "base/format.h"
#include "model/family.h"
#include "model/rope.h"

namespace tessera {
namespace {

constexpr TensorNames llama_names{
    .head = "lm_head",
    .prefix = "model.",
    .token_table = "embed_tokens",
    .final_norm = "norm",
    .layers = "layers",
    .attention_norm = "input_layernorm",
    .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
    .query_norm = "self_attn.q_norm",
    .key_norm = "self_attn.k_norm",
    .attention_out = "self_attn.o_proj",
    .mlp_norm = "post_attention_layernorm",
    .mlp_in = {"mlp.gate_proj", "mlp.up_proj"},
    .mlp_out = "mlp.down_proj",
    .ignored_suffixes = {"rotary_emb.inv_freq"},
};

Heads read_heads(const Settings& config, const LlamaDefaults& defaults, int32_t width) {
  Heads heads;
  heads.num_query = config.integer("num_attention_heads", 1, max_heads).value_or(32);

  // A null asks for one for each query head, whatever the family's default.
  const bool defaulted = defaults.num_kv_heads != 0 && !config.mentions("num_key_value_heads");
  heads.num_kv =
      config.integer("num_key_value_heads", 1, max_heads).value_or(defaulted ? defaults.num_kv_heads : heads.num_query);
  if (heads.num_query % heads.num_kv != 0) {
    config.refuse("num_key_value_heads", format_text("but it must divide the {} attention heads", heads.num_query));
  }

  heads.size = config.integer("head_dim", 1, max_head_size).value_or(defaults.head_size);
  if (heads.size == 0) heads.size = divide_width(config, "num_attention_heads", width, heads.num_query);
  if (heads.size % 2 != 0) {
    config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                  format_text("but RoPE needs heads of an even size, not {}", heads.size));
  }
  return heads;
}

}  // namespace

ModelSpec read_llama_like(const Settings& config, const LlamaDefaults& defaults) {
  ModelSpec spec{.names = &llama_names, .norm = NormKind::rms, .gated_mlp = true};
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(defaults.vocab_size);
  spec.max_context = config.integer("max_position_embeddings", 1, max_model_context).value_or(defaults.max_context);
  spec.num_layers = config.integer("num_hidden_layers", 1, max_layers).value_or(32);
  spec.width = config.integer("hidden_size", 1, max_width).value_or(4096);
  spec.mlp_width = config.integer("intermediate_size", 1, max_mlp_width).value_or(defaults.mlp_width);
  spec.heads = read_heads(config, defaults, spec.width);
  spec.attention_scale = static_cast<float>(1 / std::sqrt(spec.heads.size));
  spec.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 0, 1).value_or(1e-6));
  spec.activation = read_activation(config, "hidden_act", Activation::silu);
  spec.tied_head = config.flag("tie_word_embeddings").value_or(false);
  spec.rope.frequencies = spec.rope_frequencies = read_rope_frequencies(config, spec.heads.size, spec.max_context);
  return spec;
}

ModelSpec read_llama(const Settings& config) {
  ModelSpec spec = read_llama_like(config, {.vocab_size = 32000, .max_context = 2048, .mlp_width = 11008});
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(false);
  spec.mlp_bias = config.flag("mlp_bias").value_or(false);
  if (config.integer("sliding_window", 1, max_model_context).value_or(spec.max_context) < spec.max_context) {
    config.refuse("sliding_window", "but sliding-window attention is not supported");
  }
  return spec;
}

}  // namespace tessera
