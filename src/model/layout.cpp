#include "model/layout.h"

#include <algorithm>

#include "base/format.h"
#include "base/workspace.h"
#include "model/family.h"

namespace tessera {
namespace {

// From [queries, key, value] for each KV head to all queries, all keys, all values.
std::vector<RowRun> deinterleave(Heads heads) {
  const int32_t group = heads.num_query / heads.num_kv;
  std::vector<RowRun> runs;
  for (int32_t head = 0; head < heads.num_kv; ++head) {
    const int32_t stored = head * (group + 2) * heads.size;
    runs.push_back({stored, head * group * heads.size, group * heads.size});
    runs.push_back({stored + group * heads.size, (heads.num_query + head) * heads.size, heads.size});
    runs.push_back(
        {stored + (group + 1) * heads.size, (heads.num_query + heads.num_kv + head) * heads.size, heads.size});
  }
  return runs;
}

class Carver {
 public:
  Carver(const ModelSpec& spec, const Backend* backend, DType dtype, void* base)
      : spec_(spec), names_(*spec.names), backend_(backend), dtype_(dtype), workspace_(base) {}

  Layout carve() && {
    Weights& weights = layout_.weights;
    const std::string prefix(names_.prefix);
    weights.token_table = table(prefix, names_.token_table, spec_.vocab_size);
    if (spec_.position_table) weights.position_table = table(prefix, names_.position_table, spec_.max_context);
    weights.rope = {constant(spec_.rope.frequencies), constant(spec_.rope.long_frequencies)};
    weights.local_rope = {constant(spec_.local_rope.frequencies), constant(spec_.local_rope.long_frequencies)};
    weights.slopes = constant(spec_.slopes);
    weights.layers.resize(spec_.num_layers);
    for (int32_t index = 0; index < spec_.num_layers; ++index) carve_layer(index);
    weights.final_norm = norm(prefix, names_.final_norm, spec_.norm, spec_.width);
    weights.head = spec_.tied_head ? weights.token_table : table("", names_.head, spec_.vocab_size);
    if (spec_.head_bias) weights.head_bias = vector(format_text("{}.bias", names_.head), spec_.vocab_size, 0, 0);
    weights.logit_cap = spec_.logit_cap;
    layout_.bytes = workspace_.used_bytes();
    return std::move(layout_);
  }

 private:
  void carve_layer(int32_t index) {
    const std::string scope = format_text("{}{}.{}.", names_.prefix, names_.layers, index);
    layout_.layer_scopes.push_back(scope);
    LayerWeights& layer = layout_.weights.layers[index];
    layer.attention_norm = norm(scope, names_.attention_norm, spec_.norm, spec_.width);
    layer.mlp_norm = spec_.shared_norm ? layer.attention_norm : norm(scope, names_.mlp_norm, spec_.norm, spec_.width);
    if (spec_.head_norms) {
      layer.query_norm = norm(scope, names_.query_norm, NormKind::rms, spec_.heads.size);
      layer.key_norm = norm(scope, names_.key_norm, NormKind::rms, spec_.heads.size);
    }
    if (spec_.output_norms) {
      layer.attention_out_norm = norm(scope, names_.attention_out_norm, NormKind::rms, spec_.width);
      layer.mlp_out_norm = norm(scope, names_.mlp_out_norm, NormKind::rms, spec_.width);
    }
    carve_dense(index, Site::qkv, names_.qkv, spec_.qkv_bias);
    carve_dense(index, Site::attention_out, {names_.attention_out}, spec_.attention_out_bias);
    if (spec_.layers[index].has_experts) {
      layer.router = table(scope, names_.router, spec_.experts.count);
      carve_experts(index, Site::mlp_in, names_.expert_in);
      carve_experts(index, Site::mlp_out, {names_.expert_out});
    } else {
      carve_dense(index, Site::mlp_in, names_.mlp_in, spec_.mlp_bias);
      carve_dense(index, Site::mlp_out, {names_.mlp_out}, spec_.mlp_bias);
    }
  }

  void carve_dense(int32_t index, Site site, const TensorNames::Parts& modules, bool biased) {
    Projection& projection = take_projection(index, site);
    float* bias = workspace_.take<float>(biased ? projection.weight.num_outputs : 0);
    projection.bias = bias;
    int32_t first_row = 0;
    for (size_t part = 0; first_row < projection.weight.num_outputs; ++part) {
      const int32_t num_rows = rows_of_part(projection.weight, site, modules, part);
      MatrixSlot& slot = add_slot(index, site, std::string(modules[part]), first_row, num_rows);
      if (site == Site::qkv && names_.interleaved_qkv) slot.runs = deinterleave(spec_.heads);
      if (biased) {
        VectorSlot part_bias{slot.module + ".bias", bias ? bias + first_row : nullptr, num_rows, 0, 0, slot.runs};
        for (RowRun& run : part_bias.runs) run.row -= first_row;
        layout_.vectors.push_back(std::move(part_bias));
      }
      first_row += num_rows;
    }
  }

  void carve_experts(int32_t index, Site site, const TensorNames::Parts& modules) {
    const Weight weight = take_projection(index, site).weight;
    if (names_.stacked_experts) {
      MatrixSlot& slot = add_slot(index, site, format_text("{}.{}", names_.experts, modules[0]), 0,
                                  weight.num_experts * weight.num_outputs);
      slot.name = slot.module;
      slot.shape = {weight.num_experts, weight.num_outputs, weight.num_inputs};
      return;
    }
    for (int32_t expert = 0, first_row = 0; expert < weight.num_experts; ++expert) {
      for (size_t part = 0; first_row < (expert + 1) * weight.num_outputs; ++part) {
        const int32_t num_rows = rows_of_part(weight, site, modules, part);
        add_slot(index, site, format_text("{}.{}.{}", names_.experts, expert, modules[part]), first_row, num_rows);
        first_row += num_rows;
      }
    }
  }

  int32_t rows_of_part(const Weight& weight, Site site, const TensorNames::Parts& modules, size_t part) const {
    if (modules[1].empty()) return weight.num_outputs;
    if (site == Site::mlp_in) return weight.num_outputs / 2;
    return (part == 0 ? spec_.heads.num_query : spec_.heads.num_kv) * spec_.heads.size;
  }

  Projection& take_projection(int32_t index, Site site) {
    const LayerSpec& layer = spec_.layers[index];
    Projection& projection = layout_.weights.layers[index][site];
    projection.weight = take_weight(shape_of(spec_, layer, site));
    projection.input_order = workspace_.take<int32_t>(layer.formats[site].ordered ? projection.weight.num_inputs : 0);
    return projection;
  }

  MatrixSlot& add_slot(int32_t index, Site site, const std::string& module, int32_t first_row, int32_t num_rows) {
    Projection& projection = layout_.weights.layers[index][site];
    MatrixSlot& slot = add_slot(layout_.layer_scopes[index] + module, projection.weight, first_row, num_rows);
    slot.projection = &projection;
    slot.layer = index;
    slot.site = site;
    slot.transposed = names_.transposed;
    if (slot.transposed) std::swap(slot.shape[0], slot.shape[1]);
    return slot;
  }

  MatrixSlot& add_slot(const std::string& module, const Weight& weight, int32_t first_row, int32_t num_rows) {
    layout_.matrices.push_back({.module = module,
                                .name = module + ".weight",
                                .shape = {num_rows, weight.num_inputs},
                                .weight = weight,
                                .num_rows = num_rows,
                                .runs = {{0, first_row, num_rows}}});
    return layout_.matrices.back();
  }

  Weight table(const std::string& scope, std::string_view module, int32_t num_rows) {
    const Weight weight = take_weight({.num_outputs = num_rows, .num_inputs = spec_.width});
    add_slot(scope + std::string(module), weight, 0, num_rows);
    return weight;
  }

  Norm norm(const std::string& scope, std::string_view module, NormKind kind, int32_t size) {
    Norm norm{.kind = kind, .epsilon = spec_.norm_epsilon};
    norm.gain = vector(format_text("{}{}.weight", scope, module), size, 1, spec_.gain_offset);
    if (kind == NormKind::layer) norm.bias = vector(format_text("{}{}.bias", scope, module), size, 0, 0);
    return norm;
  }

  Weight take_weight(Weight weight) {
    weight.dtype = dtype_;
    if (backend_ != nullptr) weight.data = workspace_.take<std::byte>(backend_->weight_bytes(weight));
    return weight;
  }

  float* vector(std::string name, int32_t size, float neutral, float offset) {
    layout_.vectors.push_back({std::move(name), workspace_.take<float>(size), size, neutral, offset, {{0, 0, size}}});
    return layout_.vectors.back().data;
  }

  float* constant(const std::vector<float>& values) {
    if (values.empty()) return nullptr;
    layout_.constants.push_back({workspace_.take<float>(std::ssize(values)), values});
    return layout_.constants.back().data;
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

Weight shape_of(const ModelSpec& spec, const LayerSpec& layer, Site site) {
  const int32_t queries = spec.heads.num_query * spec.heads.size;
  const int32_t hidden = layer.has_experts ? spec.experts.mlp_width : spec.mlp_width;
  const int32_t num_experts = layer.has_experts ? spec.experts.count : 1;
  const PerSite<Weight> shapes{
      .qkv = {.num_outputs = queries + 2 * spec.heads.num_kv * spec.heads.size, .num_inputs = spec.width},
      .attention_out = {.num_outputs = spec.width, .num_inputs = queries},
      .mlp_in = {.num_outputs = spec.gated_mlp ? 2 * hidden : hidden,
                 .num_inputs = spec.width,
                 .gated = spec.gated_mlp,
                 .num_experts = num_experts},
      .mlp_out = {.num_outputs = spec.width, .num_inputs = hidden, .num_experts = num_experts}};
  Weight weight = shapes[site];
  weight.quantization = layer.formats[site].quantization;
  return weight;
}

std::vector<std::span<const MatrixSlot>> slots_by_projection(const Layout& layout) {
  std::vector<std::span<const MatrixSlot>> groups;
  for (auto first = layout.matrices.begin(); first != layout.matrices.end();) {
    const auto last = std::find_if(first, layout.matrices.end(),
                                   [&](const MatrixSlot& slot) { return slot.projection != first->projection; });
    if (first->projection != nullptr) groups.emplace_back(first, last);
    first = last;
  }
  return groups;
}

void choose_formats(ModelSpec& spec, const std::function<ProjectionFormat(std::span<const MatrixSlot>)>& choose) {
  const Layout layout = lay_out(spec);
  for (const std::span<const MatrixSlot> parts : slots_by_projection(layout)) {
    spec.layers[parts[0].layer].formats[parts[0].site] = choose(parts);
  }
}

void choose_tensor_names(ModelSpec& spec, const Safetensors::Table& tensors) {
  for (const TensorNames* names = spec.names->alternative; names != nullptr; names = names->alternative) {
    const auto is_marked = [&](const auto& entry) { return entry.first.find(names->mark) != std::string::npos; };
    if (std::ranges::any_of(tensors, is_marked)) spec.names = names;
  }
}

bool is_ignored_tensor(const ModelSpec& spec, std::string_view name) {
  const auto ends = [&](std::string_view suffix) { return !suffix.empty() && name.ends_with(suffix); };
  const auto holds = [&](std::string_view module) {
    return !module.empty() && name.find(module) != std::string_view::npos;
  };
  return std::ranges::any_of(spec.names->ignored_suffixes, ends) ||
         std::ranges::any_of(spec.names->ignored_modules, holds);
}

}  // namespace tessera
