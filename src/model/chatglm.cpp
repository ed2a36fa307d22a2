// The models that their makers publish as chatglm. ChatGLM2, ChatGLM3 and GLM-4 have the maths of glm.cpp. The first
// ChatGLM-6B has two positions for each token, and the residual of DeepNorm (arXiv 2103.10360 and 2210.02414).
#include <algorithm>
#include <cmath>

#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames first_names{
    .head = "lm_head",
    .prefix = "transformer.",
    .token_table = "word_embeddings",
    .final_norm = "final_layernorm",
    .layers = "layers",
    .attention_norm = "input_layernorm",
    .qkv = {"attention.query_key_value"},
    .attention_out = "attention.dense",
    .mlp_norm = "post_attention_layernorm",
    .mlp_in = {"mlp.dense_h_to_4h"},
    .mlp_out = "mlp.dense_4h_to_h",
    .interleaved_qkv = true,
    .ignored_suffixes = {".inv_freq"},
};

constexpr TensorNames later_names = [] {
  TensorNames names = first_names;
  names.head = "transformer.output_layer";
  names.token_table = "embedding.word_embeddings";
  names.final_norm = "encoder.final_layernorm";
  names.layers = "encoder.layers";
  names.qkv = {"self_attention.query_key_value"};
  names.attention_out = "self_attention.dense";
  return names;
}();

constexpr TensorNames multi_query_names = [] {
  TensorNames names = later_names;
  names.interleaved_qkv = false;
  return names;
}();

void read_first(const Settings& config, int32_t num_heads, ModelSpec& spec) {
  require_flags(config, {"position_encoding_2d"}, true);
  spec.names = &first_names;
  spec.vocab_size = config.integer("vocab_size", 1, max_vocab_size).value_or(130528);
  spec.max_context = config.integer("max_sequence_length", 1, max_model_context).value_or(2048);
  spec.mlp_width = config.integer("inner_hidden_size", 1, max_mlp_width).value_or(16384);
  const char* heads_key = "num_attention_heads";
  set_heads(config, heads_key, {num_heads, num_heads, divide_width(config, heads_key, spec.width, num_heads)}, spec);
  spec.norm = NormKind::layer;
  spec.activation = Activation::gelu_tanh;
  spec.qkv_bias = spec.attention_out_bias = spec.mlp_bias = true;
  spec.tied_head = config.flag("tie_word_embeddings").value_or(true);
  spec.carry = static_cast<float>(std::sqrt(2.0 * spec.num_layers));

  // Each half of a head is rotated on its own, by one of the positions.
  if (spec.heads.size % 4 != 0) config.refuse(heads_key, "but two positions need a head's size to be a multiple of 4");
  const std::vector<float> half = rope_frequencies(10000, spec.heads.size / 2);
  spec.rope.frequencies = half;
  spec.rope.frequencies.insert(spec.rope.frequencies.end(), half.begin(), half.end());
  spec.pair_distance = spec.heads.size / 4;
  spec.two_positions = true;
}

// ChatGLM2 divides its positions by rope_ratio, and later models multiply theta by it. GLM-4 has a larger vocabulary,
// but ChatGLM2 and 3 differ only in a name, which fine-tuning may replace or drop.
bool ratio_divides_positions(const Settings& config, const ModelSpec& spec) {
  constexpr int32_t glm4_vocab_size = 151552;
  if (spec.vocab_size >= glm4_vocab_size) return false;
  std::string name = config.text("_name_or_path").value_or("");
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const bool is_second = name.find("chatglm2") != std::string::npos;
  if (is_second == (name.find("chatglm3") != std::string::npos)) {
    config.refuse("rope_ratio",
                  R"(which ChatGLM2 and ChatGLM3 apply differently. Set _name_or_path to "chatglm2" or "chatglm3".)");
  }
  return is_second;
}

void read_later(const Settings& config, int32_t num_heads, ModelSpec& spec) {
  require_flags(config, {"rmsnorm", "post_layer_norm"}, true);
  require_flags(config, {"apply_residual_connection_post_layernorm", "tie_word_embeddings"}, false);
  const bool multi_query = config.flag("multi_query_attention").value_or(false);
  spec.names = multi_query ? &multi_query_names : &later_names;
  spec.vocab_size = config.integer("padded_vocab_size", 1, max_vocab_size).value_or(65024);
  spec.max_context = config.integer("seq_length", 1, max_model_context).value_or(2048);
  spec.mlp_width = config.integer("ffn_hidden_size", 1, max_mlp_width).value_or(13696);
  const char* kv_key = "multi_query_group_num";
  const int32_t num_kv = multi_query ? config.integer(kv_key, 1, max_heads).value_or(1) : num_heads;
  set_heads(config, kv_key, {num_heads, num_kv, config.integer("kv_channels", 1, max_head_size).value_or(128)}, spec);
  spec.gated_mlp = true;
  spec.attention_out_bias = spec.mlp_bias = config.flag("add_bias_linear").value_or(false);
  spec.qkv_bias = spec.mlp_bias || config.flag("add_qkv_bias").value_or(false);

  const double ratio = config.number("rope_ratio", 1e-3, 1e9).value_or(1);
  const bool is_second = ratio != 1 && ratio_divides_positions(config, spec);
  check_rotated(config, "kv_channels", spec.heads.size / 2);
  spec.rope.frequencies = rope_frequencies(is_second ? 10000 : 10000 * ratio, spec.heads.size / 2);
  if (is_second) {
    for (float& frequency : spec.rope.frequencies) frequency /= static_cast<float>(ratio);
  }
  spec.pair_distance = 1;
}

}  // namespace

ModelSpec read_chatglm(const Settings& config) {
  if (config.has("pre_seq_len")) config.refuse("pre_seq_len", "but prefix tuning is not supported");
  if (config.has("vision_config")) config.refuse("vision_config", "but GLM-4V is not supported");
  if (config.integer("quantization_bit", 0, 32).value_or(0) != 0) {
    config.refuse("quantization_bit", "but ChatGLM's own quantization is not supported. Use the original model.");
  }
  ModelSpec spec;
  spec.num_layers = config.integer("num_layers", 1, max_layers).value_or(28);
  spec.width = config.integer("hidden_size", 1, max_width).value_or(4096);
  spec.norm_epsilon = static_cast<float>(config.number("layernorm_epsilon", 0, 1).value_or(1e-5));
  const int32_t num_heads = config.integer("num_attention_heads", 1, max_heads).value_or(32);
  const bool is_first = config.mentions("position_encoding_2d") || config.mentions("inner_hidden_size");
  (is_first ? read_first : read_later)(config, num_heads, spec);
  return spec;
}

}  // namespace tessera
