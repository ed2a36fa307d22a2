#include "model/layout.h"

#include <algorithm>

#include "base/format.h"
#include "base/workspace.h"
#include "cpu/cpu_backend.h"
#include "model/family.h"
#include "model/shard.h"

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

// From the outputs of the whole model's projection, or of one expert's, to those of the shard's.
std::vector<RowRun> held_outputs(const ModelSpec& spec, const Weight& weight, Site site) {
  const int32_t rank = spec.world.tensor_rank(), tp = spec.world.tp, count = weight.num_outputs;
  if (divides_inputs(site)) return {{0, 0, count}};
  if (site == Site::mlp_in) {
    if (!weight.gated) return {{rank * count, 0, count}};
    return {{rank * (count / 2), 0, count / 2}, {(tp + rank) * (count / 2), count / 2, count / 2}};
  }
  const Heads all = spec.whole_model().heads;
  const int32_t queries = spec.heads.num_query * all.size, keys = spec.heads.num_kv * all.size;
  const int32_t first_key = (all.num_query + rank * all.num_kv / tp) * all.size;
  return {{rank * queries, 0, queries},
          {first_key, queries, keys},
          {first_key + all.num_kv * all.size, queries + keys, keys}};
}

// Follows runs into the whole model's weight with those from there into the shard's, for each expert.
std::vector<RowRun> keep_held(const std::vector<RowRun>& runs, const std::vector<RowRun>& held, int32_t whole_outputs) {
  const int32_t num_outputs = count_rows(held);
  std::vector<RowRun> kept;
  for (const RowRun& run : runs) {
    for (int32_t expert = run.row / whole_outputs; expert * whole_outputs < run.row + run.count; ++expert) {
      for (const RowRun& part : held) {
        const int32_t start = expert * whole_outputs + part.stored_row;
        const int32_t first = std::max(run.row, start), end = std::min(run.row + run.count, start + part.count);
        if (first >= end) continue;
        kept.push_back(
            {run.stored_row + first - run.row, expert * num_outputs + part.row + first - start, end - first});
      }
    }
  }
  return kept;
}

class Carver {
 public:
  Carver(const ModelSpec& spec, const Backend* backend, DType dtype, void* base)
      : spec_(spec),
        whole_(spec.whole_model()),
        names_(*spec.names),
        backend_(backend),
        dtype_(dtype),
        workspace_(base) {}

  Layout carve() && {
    Weights& weights = layout_.weights;
    const std::string prefix(names_.prefix);
    const World& world = spec_.world;
    const auto id_table = [&](const std::string& scope, std::string_view module, bool is_head) {
      const IdRange ids = ids_of(spec_);
      return table(scope, module, spec_.vocab_size, {ids.first, 0, ids.count},
                   is_head ? head_quantization() : Quantization{});
    };
    if (world.is_first_stage()) weights.token_table = id_table(prefix, names_.token_table, spec_.tied_head);
    if (spec_.position_table && world.rank == 0) {
      weights.position_table = table(prefix, names_.position_table, spec_.max_context, {0, 0, spec_.max_context});
    }
    if (world.tp > 1) {
      weights.zero_row = {constant(std::vector<float>(spec_.width)), DType::fp32, 1, spec_.width,
                          round_up(spec_.width, 8)};
    }
    weights.rope = {constant(spec_.rope.frequencies), constant(spec_.rope.long_frequencies)};
    weights.local_rope = {constant(spec_.local_rope.frequencies), constant(spec_.local_rope.long_frequencies)};
    weights.slopes = constant(spec_.slopes);
    weights.layers.resize(spec_.num_layers);
    for (int32_t index = 0; index < spec_.num_layers; ++index) carve_layer(index);
    if (world.is_last_stage()) {
      weights.final_norm = norm(prefix, names_.final_norm, spec_.norm, spec_.width);
      weights.head = !spec_.tied_head         ? id_table("", names_.head, true)
                     : world.is_first_stage() ? weights.token_table
                                              : id_table(prefix, names_.token_table, true);
      if (spec_.head_bias) {
        weights.head_bias = vector(format_text("{}.bias", names_.head), weights.head.num_outputs, 0, 0);
        layout_.vectors.back().runs[0].stored_row = ids_of(spec_).first;
      }
      weights.logit_cap = spec_.logit_cap;
    }
    layout_.bytes = workspace_.used_bytes();
    return std::move(layout_);
  }

 private:
  void carve_layer(int32_t index) {
    const std::string scope = format_text("{}{}.{}.", names_.prefix, names_.layers, spec_.first_layer + index);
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
      layer.router = table(scope, names_.router, spec_.experts.count, {0, 0, spec_.experts.count});
      carve_experts(index, Site::mlp_in, names_.expert_in);
      carve_experts(index, Site::mlp_out, {names_.expert_out});
    } else {
      carve_dense(index, Site::mlp_in, names_.mlp_in, spec_.mlp_bias);
      carve_dense(index, Site::mlp_out, {names_.mlp_out}, spec_.mlp_bias);
    }
  }

  void carve_dense(int32_t index, Site site, const TensorNames::Parts& modules, bool biased) {
    Projection& projection = take_projection(index, site);
    const Weight whole = whole_shape(index, site);
    // A sum that the ranks share takes its bias once.
    if (divides_inputs(site) && spec_.world.tensor_rank() > 0) biased = false;
    float* bias = workspace_.take<float>(biased ? projection.weight.num_outputs : 0);
    projection.bias = bias;
    int32_t first_row = 0;
    for (size_t part = 0; first_row < whole.num_outputs; ++part) {
      const int32_t num_rows = rows_of_part(whole, site, modules, part);
      const bool interleaved = site == Site::qkv && names_.interleaved_qkv;
      const MatrixSlot& slot =
          add_slot(index, site, std::string(modules[part]),
                   interleaved ? deinterleave(whole_.heads) : std::vector{RowRun{0, first_row, num_rows}});
      if (biased) {
        const int32_t first = slot.runs.front().row;
        VectorSlot part_bias{
            slot.module + ".bias", bias ? bias + first : nullptr, count_rows(slot.runs), 0, 0, slot.runs};
        for (RowRun& run : part_bias.runs) run.row -= first;
        layout_.vectors.push_back(std::move(part_bias));
      }
      first_row += num_rows;
    }
  }

  void carve_experts(int32_t index, Site site, const TensorNames::Parts& modules) {
    take_projection(index, site);
    const Weight whole = whole_shape(index, site);
    if (names_.stacked_experts) {
      MatrixSlot& slot = add_slot(index, site, format_text("{}.{}", names_.experts, modules[0]),
                                  {{0, 0, whole.num_experts * whole.num_outputs}});
      slot.name = slot.module;
      slot.shape = {whole.num_experts, whole.num_outputs, whole.num_inputs};
      return;
    }
    for (int32_t expert = 0, first_row = 0; expert < whole.num_experts; ++expert) {
      for (size_t part = 0; first_row < (expert + 1) * whole.num_outputs; ++part) {
        const int32_t num_rows = rows_of_part(whole, site, modules, part);
        add_slot(index, site, format_text("{}.{}.{}", names_.experts, expert, modules[part]),
                 {{0, first_row, num_rows}});
        first_row += num_rows;
      }
    }
  }

  Weight whole_shape(int32_t index, Site site) const {
    return shape_of(whole_, whole_.layers[spec_.first_layer + index], site);
  }

  int32_t rows_of_part(const Weight& weight, Site site, const TensorNames::Parts& modules, size_t part) const {
    if (modules[1].empty()) return weight.num_outputs;
    if (site == Site::mlp_in) return weight.num_outputs / 2;
    return (part == 0 ? whole_.heads.num_query : whole_.heads.num_kv) * whole_.heads.size;
  }

  Projection& take_projection(int32_t index, Site site) {
    const LayerSpec& layer = spec_.layers[index];
    Projection& projection = layout_.weights.layers[index][site];
    projection.weight = take_weight(shape_of(spec_, layer, site));
    projection.input_order = workspace_.take<int32_t>(layer.formats[site].ordered ? projection.weight.num_inputs : 0);
    return projection;
  }

  // The runs lead to the whole model's weight.
  MatrixSlot& add_slot(int32_t index, Site site, const std::string& module, std::vector<RowRun> runs) {
    Projection& projection = layout_.weights.layers[index][site];
    const Weight whole = whole_shape(index, site);
    const int32_t num_rows = count_rows(runs);
    if (spec_.world.tp > 1) runs = keep_held(runs, held_outputs(spec_, projection.weight, site), whole.num_outputs);
    MatrixSlot& slot =
        add_slot(layout_.layer_scopes[index] + module, projection.weight, num_rows, whole.num_inputs, std::move(runs));
    slot.stored_quantization = whole.quantization;
    if (divides_inputs(site)) slot.first_input = spec_.world.tensor_rank() * projection.weight.num_inputs;
    slot.projection = &projection;
    slot.layer = index;
    slot.site = site;
    slot.transposed = names_.transposed;
    if (slot.transposed) std::swap(slot.shape[0], slot.shape[1]);
    return slot;
  }

  MatrixSlot& add_slot(const std::string& module, const Weight& weight, int32_t num_rows, int32_t num_inputs,
                       std::vector<RowRun> runs) {
    layout_.matrices.push_back({.module = module,
                                .name = module + ".weight",
                                .shape = {num_rows, num_inputs},
                                .weight = weight,
                                .num_rows = num_rows,
                                .num_inputs = num_inputs,
                                .runs = std::move(runs)});
    return layout_.matrices.back();
  }

  Weight table(const std::string& scope, std::string_view module, int32_t num_rows, const RowRun& held,
               Quantization how = {}) {
    const Weight weight = take_weight({.num_outputs = held.count, .num_inputs = spec_.width, .quantization = how});
    add_slot(scope + std::string(module), weight, num_rows, spec_.width, {held});
    return weight;
  }

  // Only the CPU rounds the head, and only of a quantized model that is not in fp32.
  Quantization head_quantization() const {
    const auto is_quantized = [](const LayerSpec& layer) {
      return std::ranges::any_of(sites,
                                 [&](Site site) { return layer.formats[site].quantization.codes != Codes::none; });
    };
    const bool rounds =
        backend_ != nullptr && dtype_ != DType::fp32 && std::ranges::any_of(whole_.layers, is_quantized);
    return rounds && !backend_->info().is_gpu ? cpu_head_quantization : Quantization{};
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
  const ModelSpec& whole_;
  const TensorNames& names_;
  const Backend* backend_;
  DType dtype_;
  Workspace workspace_;
  Layout layout_;
};

}  // namespace

int32_t count_rows(std::span<const RowRun> runs) {
  int32_t count = 0;
  for (const RowRun& run : runs) count += run.count;
  return count;
}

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
