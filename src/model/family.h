// What a family's file provides, a reader of config.json and a table of tensor names, and the readers they share.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "checkpoint/settings.h"
#include "model/rope.h"
#include "model/spec.h"

namespace tessera {

// Names of modules, whose tensors end in ".weight" and ".bias". Those that a spec does not call for go unused.
struct TensorNames {
  // The modules whose outputs are joined into one projection, in order. Either all have their own, or one has all.
  using Parts = std::array<std::string_view, 3>;

  std::string_view head;
  std::string_view prefix;  // of all that follow, unless the checkpoint leaves it out

  std::string_view token_table;
  std::string_view position_table;
  std::string_view final_norm;
  std::string_view layers;  // with a layer's index, the prefix of all that follow

  std::string_view attention_norm;
  Parts qkv;
  std::string_view query_norm;
  std::string_view key_norm;
  std::string_view attention_out;
  std::string_view attention_out_norm;
  std::string_view mlp_norm;
  Parts mlp_in;  // gates first
  std::string_view mlp_out;
  std::string_view mlp_out_norm;

  std::string_view router;
  std::string_view experts;  // with an expert's index, the prefix of the next two
  Parts expert_in;
  std::string_view expert_out;

  bool transposed = false;       // a layer's matrices are stored as [inputs, outputs]
  bool interleaved_qkv = false;  // one module holds each KV head's queries, key and value in turn
  bool stacked_experts = false;  // one tensor, with no index or ".weight" in its name, holds a matrix of every expert

  std::array<std::string_view, 4> ignored_suffixes;  // of saved buffers that are not parameters
  std::array<std::string_view, 2> ignored_modules;   // anywhere in a name: the parts that do not make text

  // Another way in which the family is saved, which a checkpoint follows if one of its names holds that one's `mark`.
  const TensorNames* alternative = nullptr;
  std::string_view mark;
};

inline constexpr TensorNames llama_names{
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

ModelSpec read_chatglm(const Settings& config);
ModelSpec read_falcon(const Settings& config);
ModelSpec read_gemma2(const Settings& config);
ModelSpec read_gemma3(const Settings& config);
ModelSpec read_gemma3_text(const Settings& config);
ModelSpec read_glm(const Settings& config);
ModelSpec read_glm4(const Settings& config);
ModelSpec read_gpt2(const Settings& config);
ModelSpec read_gpt_neox(const Settings& config);
ModelSpec read_gptj(const Settings& config);
ModelSpec read_llama(const Settings& config);
ModelSpec read_mistral(const Settings& config);
ModelSpec read_mixtral(const Settings& config);
ModelSpec read_phi3(const Settings& config);
ModelSpec read_qwen2(const Settings& config);
ModelSpec read_qwen3(const Settings& config);
ModelSpec read_qwen3_moe(const Settings& config);
ModelSpec read_refined_web(const Settings& config);

// Well above any real model, and low enough that no size computed from them overflows.
inline constexpr int32_t max_vocab_size = 1 << 22;
inline constexpr int32_t max_model_context = 1 << 30;
inline constexpr int32_t max_layers = 1 << 10;
inline constexpr int32_t max_width = 1 << 17;
inline constexpr int32_t max_mlp_width = 1 << 20;
inline constexpr int32_t max_heads = 1 << 10;
inline constexpr int32_t max_head_size = 1 << 10;
inline constexpr int32_t max_experts = 1 << 9;
inline constexpr int32_t max_expert_width = 1 << 17;

// What transformers takes for a setting that config.json leaves out.
struct LlamaDefaults {
  int32_t vocab_size = 0;
  int32_t max_context = 0;
  int32_t num_layers = 32;
  int32_t width = 4096;
  int32_t mlp_width = 0;
  int32_t num_heads = 32;
  int32_t num_kv_heads = 0;  // 0: one for each query head
  int32_t head_size = 0;     // 0: the width divided among the heads
  double norm_epsilon = 1e-6;
  bool tied_head = false;
  RopeOptions rope;
};

// The settings and tensor names of Llama that its descendants share. It sets no biases or windows.
ModelSpec read_llama_like(const Settings& config, const LlamaDefaults& defaults);

struct Gpt2Defaults {
  int32_t vocab_size = 0;
  int32_t max_context = 0;
  int32_t num_layers = 0;
  int32_t width = 0;
  int32_t num_heads = 0;
  bool tied_head = false;
};

// The settings of GPT-2 that GPT-J shares. It sets no names, biases or positions.
ModelSpec read_gpt2_like(const Settings& config, const Gpt2Defaults& defaults);

// The size of a head when `num_heads`, read from `heads_key`, share the width.
int32_t divide_width(const Settings& config, const char* heads_key, int32_t width, int32_t num_heads);

// Sets the heads and the usual attention scale. `kv_key` is blamed if the KV heads do not divide the others.
void set_heads(const Settings& config, const char* kv_key, Heads heads, ModelSpec& spec);

Activation read_activation(const Settings& config, const char* key, Activation fallback);

// Refuses each of these flags unless it is absent or has the given value.
void require_flags(const Settings& config, std::initializer_list<const char*> keys, bool value);

// The sliding_window setting, or 0 if that is null.
int32_t read_window(const Settings& config, int32_t fallback);

// Gives `window` to the layers that slide: those that layer_types says, or else `slides`. Returns which they are.
std::vector<bool> set_windows(const Settings& config, int32_t window, ModelSpec& spec,
                              const std::function<bool(int32_t layer)>& slides = nullptr);

}  // namespace tessera
