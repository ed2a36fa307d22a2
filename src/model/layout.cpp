#include "model/layout.h"

#include <numeric>

#include "base/format.h"
#include "base/workspace.h"
#include "model/family.h"

namespace tessera {
namespace {

class Carver {
 public:
  Carver(const ModelSpec& spec, const Backend* backend, DType dtype, void* base)
      : spec_(spec), names_(*spec.names), backend_(backend), dtype_(dtype), workspace_(base) {}

  Layout carve() && {
    Weights& weights = layout_.weights;
    const std::string prefix(names_.prefix);
    weights.token_table = table(prefix, names_.token_table, spec_.vocab_size);
    if (spec_.rope_frequencies.empty()) {
      weights.position_table = table(prefix, names_.position_table, spec_.max_context);
    }
    weights.rope_frequencies = layout_.rope_frequencies = workspace_.take<float>(std::ssize(spec_.rope_frequencies));
    for (int32_t index = 0; index < spec_.num_layers; ++index) {
      weights.layers.push_back(layer(format_text("{}{}.{}.", prefix, names_.layers, index)));
    }
    weights.final_norm = norm(prefix, names_.final_norm, spec_.norm, spec_.width);
    weights.head = spec_.tied_head ? weights.token_table : table("", names_.head, spec_.vocab_size);
    layout_.bytes = workspace_.used_bytes();
    return std::move(layout_);
  }

 private:
  struct Shape {
    std::vector<int32_t> outputs;  // of each part
    int32_t num_inputs = 0;
    bool biased = false;
    bool gated = false;
  };

  LayerWeights layer(const std::string& scope) {
    const int32_t width = spec_.width;
    const int32_t queries = spec_.heads.num_query * spec_.heads.size;
    const int32_t keys = spec_.heads.num_kv * spec_.heads.size;
    const std::vector<int32_t> hidden(spec_.gated_mlp ? 2 : 1, spec_.mlp_width);

    LayerWeights layer;
    layer.attention_norm = norm(scope, names_.attention_norm, spec_.norm, width);
    layer.qkv = projection(scope, names_.qkv, {{queries, keys, keys}, width, spec_.qkv_bias});
    if (spec_.head_norms) {
      layer.query_norm = norm(scope, names_.query_norm, NormKind::rms, spec_.heads.size);
      layer.key_norm = norm(scope, names_.key_norm, NormKind::rms, spec_.heads.size);
    }
    layer.attention_out = projection(scope, {names_.attention_out}, {{width}, queries, spec_.attention_out_bias});
    layer.mlp_norm = norm(scope, names_.mlp_norm, spec_.norm, width);
    layer.mlp_in = projection(scope, names_.mlp_in, {hidden, width, spec_.mlp_bias, spec_.gated_mlp});
    layer.mlp_out = projection(scope, {names_.mlp_out}, {{width}, spec_.mlp_width, spec_.mlp_bias});
    return layer;
  }

  Projection projection(const std::string& scope, const TensorNames::Parts& modules, Shape shape) {
    const int32_t num_outputs = std::accumulate(shape.outputs.begin(), shape.outputs.end(), 0);
    if (modules[1].empty()) shape.outputs = {num_outputs};
    const Weight weight = take_weight(num_outputs, shape.num_inputs, shape.gated);
    float* bias = shape.biased ? workspace_.take<float>(num_outputs) : nullptr;
    int32_t first_row = 0;
    for (size_t part = 0; part < shape.outputs.size(); ++part) {
      const std::string module = scope + std::string(modules[part]);
      const int32_t num_rows = shape.outputs[part];
      layout_.matrices.push_back({module + ".weight", weight, first_row, num_rows, names_.transposed});
      if (shape.biased) layout_.vectors.push_back({module + ".bias", bias ? bias + first_row : nullptr, num_rows, 0});
      first_row += num_rows;
    }
    return {weight, bias};
  }

  Weight table(const std::string& scope, std::string_view module, int32_t num_rows) {
    const Weight weight = take_weight(num_rows, spec_.width, false);
    layout_.matrices.push_back({format_text("{}{}.weight", scope, module), weight, 0, num_rows});
    return weight;
  }

  Norm norm(const std::string& scope, std::string_view module, NormKind kind, int32_t size) {
    Norm norm{.kind = kind, .epsilon = spec_.norm_epsilon};
    norm.gain = take_vector(format_text("{}{}.weight", scope, module), size, 1);
    if (kind == NormKind::layer) norm.bias = take_vector(format_text("{}{}.bias", scope, module), size, 0);
    return norm;
  }

  Weight take_weight(int32_t num_outputs, int32_t num_inputs, bool gated) {
    Weight weight{.dtype = dtype_, .num_outputs = num_outputs, .num_inputs = num_inputs, .gated = gated};
    if (backend_ != nullptr) weight.data = workspace_.take<std::byte>(backend_->weight_bytes(weight));
    return weight;
  }

  float* take_vector(std::string name, int32_t size, float neutral) {
    layout_.vectors.push_back({std::move(name), workspace_.take<float>(size), size, neutral});
    return layout_.vectors.back().data;
  }

  const ModelSpec& spec_;
  const TensorNames& names_;
  const Backend* backend_;
  DType dtype_;
  Workspace workspace_;
  Layout layout_;
};

}  // namespace

Layout lay_out(const ModelSpec& spec, const Backend* backend, DType dtype, void* base) {
  return Carver(spec, backend, dtype, base).carve();
}

}  // namespace tessera
