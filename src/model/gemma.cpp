// Gemma 2 and 3: norms on both sides of each block, and layers with a window between those without. Gemma 2 caps its
// scores and logits. Gemma 3 norms each query and key head, and gives the layers with a window a RoPE of their own.
#include <cmath>

#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames gemma_names = [] {
  TensorNames names = llama_names;
  names.attention_out_norm = "post_attention_layernorm";
  names.mlp_norm = "pre_feedforward_layernorm";
  names.mlp_out_norm = "post_feedforward_layernorm";
  return names;
}();

// As transformers holds a multimodal model in memory.
constexpr TensorNames nested_names = [] {
  TensorNames names = gemma_names;
  names.prefix = names.mark = "model.language_model.";
  names.ignored_modules = {"vision_tower.", "multi_modal_projector."};
  return names;
}();

constexpr TensorNames multimodal_names = [] {
  TensorNames names = nested_names;
  names.head = "language_model.lm_head";
  names.prefix = "language_model.model.";
  names.alternative = &nested_names;
  return names;
}();

float read_cap(const Settings& config, const char* key, double fallback) {
  return static_cast<float>(config.number(key, 1e-3, 1e6).value_or(config.mentions(key) ? 0 : fallback));
}

ModelSpec read_gemma(const Settings& config, int32_t vocab_size, int32_t max_context, const RopeOptions& rope) {
  require_flags(config, {"use_bidirectional_attention"}, false);
  ModelSpec spec = read_llama_like(config, {.vocab_size = vocab_size,
                                            .max_context = max_context,
                                            .num_layers = 26,
                                            .width = 2304,
                                            .mlp_width = 9216,
                                            .num_heads = 8,
                                            .num_kv_heads = 4,
                                            .head_size = 256,
                                            .tied_head = true,
                                            .rope = rope});
  spec.names = &gemma_names;
  spec.output_norms = true;
  spec.gain_offset = 1;
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.width));
  spec.attention_scale =
      static_cast<float>(1 / std::sqrt(config.number("query_pre_attn_scalar", 1, 1e9).value_or(256)));
  spec.activation = read_activation(config, "hidden_activation", Activation::gelu_tanh);
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(false);
  return spec;
}

}  // namespace

ModelSpec read_gemma2(const Settings& config) {
  ModelSpec spec = read_gemma(config, 256000, 8192, {});
  spec.attention_cap = read_cap(config, "attn_logit_softcapping", 50);
  spec.logit_cap = read_cap(config, "final_logit_softcapping", 30);
  set_windows(config, read_window(config, 4096), spec, [](int32_t layer) { return layer % 2 == 0; });
  return spec;
}

ModelSpec read_gemma3_text(const Settings& config) {
  if (config.has("attn_logit_softcapping")) config.refuse("attn_logit_softcapping", "but Gemma 3 caps no scores");
  ModelSpec spec = read_gemma(config, 262208, 131072, {.theta = 1e6, .layer_type = "full_attention"});
  spec.head_norms = true;
  spec.logit_cap = read_cap(config, "final_logit_softcapping", 0);
  spec.local_rope = read_rope(
      config, {.theta_key = "rope_local_base_freq", .layer_type = "sliding_attention", .reads_scaling = false}, spec);
  const int32_t period = config.integer("sliding_window_pattern", 1, max_layers).value_or(6);
  const std::vector<bool> sliding =
      set_windows(config, read_window(config, 4096), spec, [&](int32_t layer) { return (layer + 1) % period != 0; });
  for (int32_t index = 0; index < spec.num_layers; ++index) spec.layers[index].local_rope = sliding[index];
  return spec;
}

ModelSpec read_gemma3(const Settings& config) {
  const std::optional<Settings> text = config.section("text_config");
  if (!text) config.refuse("text_config", "which describes the text model");
  ModelSpec spec = read_gemma3_text(*text);
  spec.names = &multimodal_names;
  spec.tied_head = config.flag("tie_word_embeddings").value_or(true);
  spec.notice = "this model also takes images, but only its text model is loaded";
  return spec;
}

}  // namespace tessera
