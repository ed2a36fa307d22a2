// Mixtral and Qwen3-MoE: Mistral and Qwen3 with a choice of experts in place of the MLP.
#include <algorithm>

#include "base/format.h"
#include "model/family.h"

namespace tessera {
namespace {

// As transformers holds experts in memory, and saves them if it is told not to keep the original format.
constexpr TensorNames stacked_names = [] {
  TensorNames names = llama_names;
  names.router = "mlp.gate";
  names.experts = "mlp.experts";
  names.expert_in = {"gate_up_proj"};
  names.expert_out = "down_proj";
  names.stacked_experts = true;
  names.mark = ".mlp.experts.gate_up_proj";
  return names;
}();

constexpr TensorNames qwen_names = [] {
  TensorNames names = stacked_names;
  names.expert_in = {"gate_proj", "up_proj"};
  names.stacked_experts = false;
  names.alternative = &stacked_names;
  names.mark = ".mlp.experts.0.";
  return names;
}();

constexpr TensorNames mixtral_names = [] {
  TensorNames names = llama_names;
  names.router = "block_sparse_moe.gate";
  names.experts = "block_sparse_moe.experts";
  names.expert_in = {"w1", "w3"};
  names.expert_out = "w2";
  names.alternative = &qwen_names;
  return names;
}();

Experts read_experts(const Settings& config, const char* width_key, Experts experts) {
  const char* count_key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  experts.count = config.integer(count_key, 1, max_experts).value_or(experts.count);
  experts.num_chosen = config.integer("num_experts_per_tok", 1, max_experts).value_or(experts.num_chosen);
  if (experts.num_chosen > experts.count) {
    config.refuse("num_experts_per_tok",
                  format_text("but a token cannot take more than the {} experts", experts.count));
  }
  experts.mlp_width = config.integer(width_key, 1, max_expert_width).value_or(experts.mlp_width);
  return experts;
}

}  // namespace

ModelSpec read_mixtral(const Settings& config) {
  ModelSpec spec = read_llama_like(config, {.vocab_size = 32000,
                                            .max_context = 131072,
                                            .mlp_width = 14336,
                                            .num_kv_heads = 8,
                                            .norm_epsilon = 1e-5,
                                            .rope = {.theta = 1e6}});
  spec.names = &mixtral_names;
  spec.experts = read_experts(config, "intermediate_size",
                              {.count = 8, .num_chosen = 2, .mlp_width = spec.mlp_width, .renormalize = true});
  set_windows(config, read_window(config, 0), spec);
  for (LayerSpec& layer : spec.layers) layer.has_experts = true;
  return spec;
}

ModelSpec read_qwen3_moe(const Settings& config) {
  ModelSpec spec = read_llama_like(config, {.vocab_size = 151936,
                                            .max_context = 32768,
                                            .num_layers = 24,
                                            .width = 2048,
                                            .mlp_width = 6144,
                                            .num_kv_heads = 4});
  spec.names = &qwen_names;
  spec.head_norms = true;
  spec.qkv_bias = spec.attention_out_bias = config.flag("attention_bias").value_or(false);
  spec.experts = read_experts(config, "moe_intermediate_size", {.count = 128, .num_chosen = 8, .mlp_width = 768});
  spec.experts.renormalize = config.flag("norm_topk_prob").value_or(false);
  set_windows(config, config.flag("use_sliding_window").value_or(false) ? read_window(config, 4096) : 0, spec);

  const int32_t period = config.integer("decoder_sparse_step", 1, max_layers).value_or(1);
  const std::vector<int32_t> dense = config.integers("mlp_only_layers", 0, max_layers);
  for (int32_t index = 0; index < spec.num_layers; ++index) {
    spec.layers[index].has_experts = (index + 1) % period == 0 && std::ranges::find(dense, index) == dense.end();
  }
  return spec;
}

}  // namespace tessera
