// Phi-3, Phi-3.5 and Phi-4: Mistral with joined projections, and often LongRoPE.
#include "model/family.h"

namespace tessera {
namespace {

constexpr TensorNames phi3_names = [] {
  TensorNames names = llama_names;
  names.qkv = {"self_attn.qkv_proj"};
  names.mlp_in = {"mlp.gate_up_proj"};
  return names;
}();

}  // namespace

ModelSpec read_phi3(const Settings& config) {
  ModelSpec spec = read_llama_like(config, {.vocab_size = 32064,
                                            .max_context = 4096,
                                            .width = 3072,
                                            .mlp_width = 8192,
                                            .norm_epsilon = 1e-5,
                                            .rope = {.rotated_share = 1, .is_phi = true}});
  spec.names = &phi3_names;
  set_windows(config, read_window(config, 0), spec);
  return spec;
}

}  // namespace tessera
