#include "model/spec.h"

#include <algorithm>

#include "base/format.h"
#include "model/family.h"
#include "model/layout.h"
#include "model/weights.h"

namespace tessera {
namespace {

struct Family {
  std::string_view model_type;
  ModelSpec (*read)(const Settings&);
};

constexpr Family families[] = {
    {"chatglm", read_chatglm},
    {"falcon", read_falcon},
    {"gemma2", read_gemma2},
    {"gemma3", read_gemma3},
    {"gemma3_text", read_gemma3_text},
    {"glm", read_glm},
    {"glm4", read_glm4},
    {"gpt2", read_gpt2},
    {"gpt_neox", read_gpt_neox},
    {"gptj", read_gptj},
    {"llama", read_llama},
    {"mistral", read_mistral},
    {"mixtral", read_mixtral},
    {"phi3", read_phi3},
    {"qwen2", read_qwen2},
    {"qwen3", read_qwen3},
    {"qwen3_moe", read_qwen3_moe},
    {"RefinedWeb", read_refined_web},
    {"RefinedWebModel", read_refined_web},
};

const Family& find_family(const Settings& config) {
  const std::optional<std::string> model_type = config.text("model_type");
  std::string supported;
  for (const Family& family : families) {
    if (model_type == family.model_type) return family;
    supported += format_text("{}{}", supported.empty() ? "" : ", ", family.model_type);
  }
  config.refuse("model_type", "but it must be one of the supported families: " + supported);
}

// Settings with which transformers changes the maths of any family.
void refuse_unsupported(const Settings& config) {
  for (const char* key : {"attention_chunk_size", "per_layer_config"}) {
    if (config.has(key)) config.refuse(key, "which is not supported");
  }
  if (!config.flag("is_causal").value_or(true)) config.refuse("is_causal", "but only causal attention is supported");
}

// Only a hint for choosing a type: each tensor carries its own. The default loses nothing, whatever they are.
// Where a block's output is normed, nothing in training bounds it, and in Gemma 3 and GLM-4-0414 it passes fp16's
// range. Quantizers save those models as fp16 all the same.
DType read_stored_dtype(const Settings& config, const ModelSpec& spec) {
  const std::optional<std::string> name = config.text(config.has("dtype") ? "dtype" : "torch_dtype");
  if (name == "bfloat16") return DType::bf16;
  if (name == "float16") return spec.output_norms ? DType::bf16 : DType::fp16;
  return DType::fp32;
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder, const QuantizeOptions& options) {
  const std::filesystem::path file = folder / "config.json";
  if (!std::filesystem::exists(file)) {
    fail("{} has no config.json. Use a model as transformers saves it, with safetensors weights.", folder.string());
  }
  const Settings config(file);
  const Family& family = find_family(config);
  refuse_unsupported(config);
  ModelSpec spec = family.read(config);
  spec.family = family.model_type;
  spec.stored_dtype = read_stored_dtype(config, spec);
  if (spec.layers.empty()) set_windows(config, 0, spec);
  spec.quantization = QuantizationPlan(folder, options);
  apply_quantization(spec);
  return spec;
}

void limit_attention(ModelSpec& spec, int32_t window) {
  for (LayerSpec& layer : spec.layers) layer.window = layer.window == 0 ? window : std::min(layer.window, window);
}

Workload workload_of(const ModelSpec& spec) {
  Workload workload{.heads = spec.heads,
                    .width = spec.width,
                    .vocab_size = spec.vocab_size,
                    .windows = {spec.layers[0].window, spec.layers[0].window},
                    .num_experts = spec.experts.count,
                    .num_chosen_experts = spec.experts.num_chosen};
  for (const LayerSpec& layer : spec.layers) {
    if (layer.window != workload.windows[0]) workload.windows[1] = layer.window;
    for (const Site site : sites) {
      const int32_t num_inputs = shape_of(spec, layer, site).num_inputs;
      if (layer.formats[site].ordered) workload.max_ordered_inputs = std::max(workload.max_ordered_inputs, num_inputs);
    }
  }
  return workload;
}

}  // namespace tessera
