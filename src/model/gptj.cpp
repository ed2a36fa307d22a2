// GPT-J: attention and the MLP side by side behind one layer norm, and interleaved RoPE on the start of each head.
#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames gptj_names{
    .head = "lm_head",
    .prefix = "transformer.",
    .token_table = "wte",
    .final_norm = "ln_f",
    .layers = "h",
    .attention_norm = "ln_1",
    .qkv = {"attn.q_proj", "attn.k_proj", "attn.v_proj"},
    .attention_out = "attn.out_proj",
    .mlp_in = {"mlp.fc_in"},
    .mlp_out = "mlp.fc_out",
    .ignored_suffixes = {".attn.bias", ".attn.masked_bias"},
};

}  // namespace

ModelSpec read_gptj(const Settings& config) {
  ModelSpec spec = read_gpt2_like(
      config, {.vocab_size = 50400, .max_context = 2048, .num_layers = 28, .width = 4096, .num_heads = 16});
  spec.names = &gptj_names;
  spec.parallel = spec.shared_norm = true;
  spec.mlp_bias = spec.head_bias = true;
  const int32_t num_rotated = config.integer("rotary_dim", 1, max_head_size).value_or(64);
  if (num_rotated > spec.heads.size) config.refuse("rotary_dim", "but a head is smaller than the part to rotate");
  check_rotated(config, "rotary_dim", num_rotated);
  spec.rope.frequencies = rope_frequencies(10000, num_rotated);
  spec.pair_distance = 1;
  return spec;
}

}  // namespace tessera
