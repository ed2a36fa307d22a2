// Falcon. 7B has one KV head, and attention and the MLP side by side behind one layer norm; 40B and 180B have groups of
// heads and two norms; the RW models have ALiBi, and one block after the other.
#include <bit>
#include <cmath>

#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames falcon_names{
    .head = "lm_head",
    .prefix = "transformer.",
    .token_table = "word_embeddings",
    .final_norm = "ln_f",
    .layers = "h",
    .attention_norm = "input_layernorm",
    .qkv = {"self_attention.query_key_value"},
    .attention_out = "self_attention.dense",
    .mlp_norm = "post_attention_layernorm",
    .mlp_in = {"mlp.dense_h_to_4h"},
    .mlp_out = "mlp.dense_4h_to_h",
    .interleaved_qkv = true,
    .ignored_suffixes = {"rotary_emb.inv_freq"},
};

constexpr TensorNames two_norm_names = [] {
  TensorNames names = falcon_names;
  names.attention_norm = "ln_attn";
  names.mlp_norm = "ln_mlp";
  return names;
}();

// A geometric series down to 2^-8 for the largest power of two of heads; any others fall between (arXiv 2108.12409).
// Falcon was trained with them in bf16, and scales them as it does the scores.
std::vector<float> alibi_slopes(int32_t num_heads, float scale) {
  const auto series = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(num_heads)));
  std::vector<float> slopes(num_heads);
  for (int32_t head = 0; head < num_heads; ++head) {
    const double step = head < series ? head + 1 : head - series + 0.5;
    auto slope = static_cast<float>(std::exp2(-8 * step / series));
    uint16_t rounded = 0;
    convert(&slope, DType::fp32, &rounded, DType::bf16, 1);
    convert(&rounded, DType::bf16, &slope, DType::fp32, 1);
    slopes[head] = slope * scale;
  }
  return slopes;
}

// The keys and defaults that changed when Falcon came to transformers.
struct Spelling {
  const char* layers_key = "num_hidden_layers";
  const char* heads_key = "num_attention_heads";
  const char* kv_key = "num_kv_heads";
  bool grouped = false;
  bool like_7b = true;  // the default of multi_query and parallel_attn
};

ModelSpec read_as(const Settings& config, const Spelling& spelling) {
  const bool grouped = config.flag("new_decoder_architecture").value_or(spelling.grouped);
  ModelSpec spec{.names = &falcon_names, .norm = NormKind::layer};
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(65024);
  spec.max_context = config.integer("max_position_embeddings", 1, max_model_context).value_or(2048);
  spec.num_layers = config.integer(spelling.layers_key, 1, max_layers).value_or(32);
  spec.width = config.integer(config.has("n_embed") ? "n_embed" : "hidden_size", 1, max_width).value_or(4544);
  spec.mlp_width = config.integer("ffn_hidden_size", 1, max_mlp_width).value_or(4 * spec.width);

  Heads heads{.num_query = config.integer(spelling.heads_key, 1, max_heads).value_or(71)};
  heads.size = divide_width(config, spelling.heads_key, spec.width, heads.num_query);
  if (grouped) {
    heads.num_kv = config.integer(spelling.kv_key, 1, max_heads).value_or(heads.num_query);
  } else {
    heads.num_kv = config.flag("multi_query").value_or(spelling.like_7b) ? 1 : heads.num_query;
  }
  set_heads(config, spelling.kv_key, heads, spec);

  spec.parallel = config.flag("parallel_attn").value_or(grouped || spelling.like_7b);
  if (grouped && !spec.parallel) config.refuse("parallel_attn", "but the new decoder architecture is always parallel");
  const int32_t num_norms = config.integer("num_ln_in_parallel_attn", 1, grouped ? 2 : 1).value_or(grouped ? 2 : 1);
  spec.shared_norm = spec.parallel && num_norms == 1;
  if (num_norms == 2) spec.names = &two_norm_names;

  spec.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 0, 1).value_or(1e-5));
  spec.activation = read_activation(config, "activation", Activation::gelu_erf);
  spec.qkv_bias = spec.attention_out_bias = spec.mlp_bias = config.flag("bias").value_or(false);
  spec.tied_head = config.flag("tie_word_embeddings").value_or(true);
  if (config.flag("alibi").value_or(false)) {
    spec.slopes = alibi_slopes(heads.num_query, spec.attention_scale);
  } else {
    spec.rope = read_rope(config, {}, spec);
  }
  return spec;
}

}  // namespace

ModelSpec read_falcon(const Settings& config) { return read_as(config, {}); }

ModelSpec read_refined_web(const Settings& config) {
  require_flags(config, {"apply_residual_connection_post_layernorm"}, false);
  return read_as(config, {.layers_key = "n_layer",
                          .heads_key = "n_head",
                          .kv_key = "n_head_kv",
                          .grouped = config.has("n_head_kv"),
                          .like_7b = false});
}

}  // namespace tessera
