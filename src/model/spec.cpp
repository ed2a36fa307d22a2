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
    {"gpt2", read_gpt2}, {"llama", read_llama}, {"qwen2", read_qwen2}, {"qwen3", read_qwen3}};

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
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") {
      config.refuse("layer_types", format_text("but layers of type {:?} are not supported", type));
    }
  }
  for (const char* key : {"attention_chunk_size", "per_layer_config"}) {
    if (config.has(key)) config.refuse(key, "which is not supported");
  }
  if (!config.flag("is_causal").value_or(true)) config.refuse("is_causal", "but only causal attention is supported");
}

// Only a hint for choosing a type: each tensor carries its own. The default loses nothing, whatever they are.
DType read_stored_dtype(const Settings& config) {
  const std::optional<std::string> name = config.text(config.has("dtype") ? "dtype" : "torch_dtype");
  if (name == "bfloat16") return DType::bf16;
  if (name == "float16") return DType::fp16;
  return DType::fp32;
}

}  // namespace

int32_t divide_width(const Settings& config, const char* heads_key, int32_t width, int32_t num_heads) {
  if (width % num_heads != 0 || width / num_heads > max_head_size) {
    config.refuse(heads_key, format_text("but the heads must divide the width of {} evenly, with at most {} each",
                                         width, max_head_size));
  }
  return width / num_heads;
}

Activation read_activation(const Settings& config, const char* key, Activation fallback) {
  const std::optional<std::string> name = config.text(key);
  if (!name) return fallback;
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  if (name == "gelu") return Activation::gelu_erf;
  config.refuse(key, "but only silu, swish, gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are supported");
}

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
  spec.stored_dtype = read_stored_dtype(config);
  spec.layers.resize(spec.num_layers);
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
      workload.max_linear_inputs = std::max(workload.max_linear_inputs, num_inputs);
      if (layer.formats[site].ordered) workload.max_ordered_inputs = std::max(workload.max_ordered_inputs, num_inputs);
    }
  }
  return workload;
}

}  // namespace tessera
