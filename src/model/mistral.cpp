// Mistral: Llama with a sliding window.
#include "model/family.h"

namespace tessera {

ModelSpec read_mistral(const Settings& config) {
  ModelSpec spec =
      read_llama_like(config, {.vocab_size = 32000, .max_context = 131072, .mlp_width = 14336, .num_kv_heads = 8});
  set_windows(config, read_window(config, 4096), spec);
  return spec;
}

}  // namespace tessera
