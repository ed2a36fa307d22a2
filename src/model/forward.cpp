#include "model/forward.h"

#include <algorithm>
#include <utility>

#include "model/layout.h"
#include "model/shard.h"

namespace tessera {
namespace {

// Starts a norm by adding what the layer before `next` left in the deltas.
AddNorm close_layer(const Weights& weights, const Activations& activations, int32_t next, int32_t num_tokens) {
  AddNorm op{.residual = activations.residual.first_rows(num_tokens)};
  if (next > 0) {
    op.delta = activations.delta.first_rows(num_tokens);
    op.delta_norm = weights.layers[next - 1].mlp_out_norm;
    op.second_delta = activations.parallel_delta.first_rows(num_tokens);
  }
  return op;
}

class LayerPass {
 public:
  LayerPass(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
            int32_t index, const Batch& batch, const StepAdapters& adapters, const LayerWatcher& watcher)
      : backend_(backend),
        spec_(spec),
        weights_(weights),
        room_(activations),
        index_(index),
        layer_(weights.layers[index]),
        batch_(batch),
        adapters_(adapters.layers.empty() ? PerSite<AdapterWeights>{} : adapters.layers[index]),
        watcher_(watcher) {}

  // Each block leaves its result in a delta, and the next norm adds it to the residual. Where ranks share the layer,
  // that norm first sums their deltas.
  void run(const KvLayer& cache, LastMlp mlp_rows = LastMlp::all_tokens) {
    Operand normed = input_of(Site::qkv, room_.normed, batch_.num_tokens);
    // One norm serves both blocks if they round it alike.
    const auto rounding = [&](Site site) {
      return std::pair(layer_[site].weight.quantization.input, layer_[site].input_scale);
    };
    const bool norm_once = spec_.shared_norm && rounding(Site::qkv) == rounding(Site::mlp_in);
    normed.quantized.keep_plain |= norm_once && adapters_[Site::mlp_in].rank > 0;
    normalize(close_layer(weights_, room_, index_, batch_.num_tokens), layer_.attention_norm, normed);
    attend(normed, cache, rows(spec_.parallel ? room_.parallel_delta : room_.delta));
    if (spec_.parallel && is_shared()) room_.exchange.collectives->all_reduce(rows(room_.parallel_delta));

    const bool has_experts = spec_.layers[index_].has_experts;
    normed = has_experts ? Operand{rows(room_.normed.plain)} : input_of(Site::mlp_in, room_.normed, batch_.num_tokens);
    if (!norm_once) {
      normalize({.residual = rows(room_.residual),
                 .delta = spec_.parallel ? Matrix{} : rows(room_.delta),
                 .delta_norm = layer_.attention_out_norm},
                layer_.mlp_norm, normed);
    }
    if (has_experts) {
      run_experts(normed.plain);
    } else if (mlp_rows == LastMlp::all_tokens) {
      run_mlp(normed);
    } else if (batch_.num_samples > 0) {
      normed = input_of(Site::mlp_in, room_.normed, batch_.num_samples);
      normalize({.residual = rows(room_.residual), .gather = batch_.sampled_from}, layer_.mlp_norm, normed);
      run_mlp(normed);
    }
  }

 private:
  // Activations as one operation writes them and the next reads them.
  struct Operand {
    Matrix plain;
    QuantizedRows quantized;
  };

  Matrix rows(const Matrix& matrix) const { return matrix.first_rows(batch_.num_tokens); }

  bool is_shared() const { return spec_.world.tp > 1; }

  bool takes_codes(Site site) const {
    return backend_.input_codes(layer_[site].weight.quantization) != InputCodes::none;
  }

  Operand input_of(Site site, const ProjectionInput& room, int32_t num_rows) const {
    Operand input{room.plain.first_rows(num_rows)};
    if (takes_codes(site)) {
      input.quantized = {.codes = room.codes.first_rows(num_rows),
                         .scales = room.scales,
                         .fixed_scale = layer_[site].input_scale,
                         .keep_plain = adapters_[site].rank > 0};
      if (layer_[site].weight.quantization.input == InputCodes::int8) input.quantized.codes.dtype = DType::int8;
    }
    return input;
  }

  void normalize(AddNorm op, const Norm& norm, const Operand& out) {
    op.norm = norm;
    op.out = out.plain;
    op.quantized = out.quantized;
    op.carry = spec_.carry;
    if (is_shared() && op.delta.data != nullptr) return room_.exchange.collectives->reduce_add_norm(op);
    backend_.add_norm(op);
  }

  // An order scatters a shard's inputs over all the ranks.
  Matrix plain_input(Site site, const Matrix& own) {
    if (!is_shared() || !divides_inputs(site) || layer_[site].input_order == nullptr) return own;
    Matrix whole = room_.exchange.inputs.first_rows(own.num_rows);
    whole.num_columns = spec_.world.tp * own.num_columns;
    room_.exchange.collectives->gather({.part = own, .whole = whole, .scratch = room_.exchange.scratch});
    return whole;
  }

  void project(Site site, const Operand& in, const Operand& out, const int32_t* expert_offsets = nullptr) {
    const Projection& projection = layer_[site];
    Matrix addend;
    if (const AdapterWeights& update = adapters_[site]; update.rank > 0) {
      Matrix low = rows(room_.low);
      low.num_columns = update.num_parts * update.rank;
      addend = rows(room_.addend);
      addend.num_columns = projection.weight.num_outputs;
      backend_.adapt({.in = in.plain, .weights = update, .batch = batch_, .low = low, .out = addend});
    }
    const Linear op{.in = plain_input(site, in.plain),
                    .weight = projection.weight,
                    .bias = projection.bias,
                    .activation = site == Site::mlp_in ? spec_.activation : Activation::none,
                    .out = out.plain,
                    .quantized_in = in.quantized,
                    .quantized = out.quantized,
                    .addend = addend,
                    .input_order = projection.input_order,
                    .expert_offsets = expert_offsets};
    if (watcher_.before_linear) watcher_.before_linear(site, op);
    backend_.linear(op);
  }

  void attend(const Operand& normed, KvLayer cache, const Matrix& delta) {
    const LayerSpec& layer_spec = spec_.layers[index_];
    const Matrix qkv = rows(room_.qkv);
    const Operand mixed = input_of(Site::attention_out, room_.mixed, batch_.num_tokens);
    if (cache.dtype == DType::fp8) {
      cache.key_scale = layer_.key_scale;
      cache.value_scale = layer_.value_scale;
    }
    project(Site::qkv, normed, {qkv});
    const RopeStore store{.qkv = qkv,
                          .heads = spec_.heads,
                          .angles = rows(layer_spec.local_rope ? room_.local_angles : room_.angles),
                          .query_norm = layer_.query_norm,
                          .key_norm = layer_.key_norm,
                          .cache = cache,
                          .batch = batch_,
                          .pair_distance = spec_.pair_distance};
    if (watcher_.before_store) watcher_.before_store(store);
    backend_.store_and_attend(store, {.qkv = qkv,
                                      .heads = spec_.heads,
                                      .scale = spec_.attention_scale,
                                      .cache = cache,
                                      .batch = batch_,
                                      .out = mixed.plain,
                                      .quantized = mixed.quantized,
                                      .window = layer_spec.window,
                                      .soft_cap = spec_.attention_cap,
                                      .slopes = weights_.slopes});
    project(Site::attention_out, mixed, {delta});
  }

  void run_mlp(const Operand& normed) {
    const int32_t num_rows = normed.plain.num_rows;
    const Operand hidden = input_of(Site::mlp_out, room_.hidden, num_rows);
    project(Site::mlp_in, normed, hidden);
    project(Site::mlp_out, hidden, {room_.delta.first_rows(num_rows)});
  }

  void run_experts(const Matrix& normed) {
    const int32_t num_rows = batch_.num_tokens * spec_.experts.num_chosen;
    const Matrix logits = rows(room_.router_logits);
    const Operand in = input_of(Site::mlp_in, room_.expert_in, num_rows);
    const Operand hidden = input_of(Site::mlp_out, room_.expert_hidden, num_rows);
    const Matrix out = room_.expert_out.first_rows(num_rows);
    backend_.linear({.in = normed, .weight = layer_.router, .out = logits});
    backend_.route({.logits = logits,
                    .renormalize = spec_.experts.renormalize,
                    .batch = batch_,
                    .routing = room_.routing,
                    .in = normed,
                    .out = in.plain,
                    .quantized = in.quantized});
    project(Site::mlp_in, in, hidden, room_.routing.offsets);
    project(Site::mlp_out, hidden, {out}, room_.routing.offsets);
    backend_.combine({.in = out, .routing = room_.routing, .out = rows(room_.delta)});
  }

  Backend& backend_;
  const ModelSpec& spec_;
  const Weights& weights_;
  const Activations& room_;
  int32_t index_;
  const LayerWeights& layer_;
  const Batch& batch_;
  PerSite<AdapterWeights> adapters_;
  const LayerWatcher& watcher_;
};

// What the layers that have experts, or those that have none, ask of the workspace.
struct Needs {
  int32_t hidden_width = 0;
  int32_t max_outputs = 0;
  PerSite<bool> codes{};
};

Needs needs_of(const ModelSpec& spec, bool has_experts) {
  Needs needs;
  for (const LayerSpec& layer : spec.layers) {
    for (const Site site : sites) {
      const bool is_expert = layer.has_experts && (site == Site::mlp_in || site == Site::mlp_out);
      if (is_expert != has_experts) continue;
      const Weight weight = shape_of(spec, layer, site);
      if (site == Site::mlp_out) needs.hidden_width = weight.num_inputs;
      needs.max_outputs = std::max(needs.max_outputs, weight.num_outputs);
      needs.codes[site] |= weight.quantization.input != InputCodes::none;
    }
  }
  return needs;
}

Exchange carve_exchange(Workspace& workspace, const ModelSpec& spec, DType dtype, int32_t num_tokens,
                        int32_t num_samples) {
  const int32_t tp = spec.world.tp;
  if (tp == 1) return {};
  int32_t num_ordered = 0;
  for (const LayerSpec& layer : spec.layers) {
    for (const Site site : {Site::attention_out, Site::mlp_out}) {
      if (layer.formats[site].ordered) num_ordered = std::max(num_ordered, shape_of(spec, layer, site).num_inputs);
    }
  }
  Exchange exchange{.tokens = workspace.take<int32_t>(num_tokens),
                    .logits = workspace.take_matrix(DType::fp32, num_samples, ids_of(spec).padded_count),
                    .inputs = workspace.take_matrix(dtype, num_tokens, tp * num_ordered)};
  const Matrix ordered = Workspace().take_matrix(dtype, num_tokens, num_ordered);
  exchange.scratch = workspace.take<std::byte>(
      tp * std::max(num_spanned(exchange.logits) * size_of(DType::fp32), num_spanned(ordered) * size_of(dtype)));
  return exchange;
}

// Each rank embeds the tokens whose rows it holds, and zeros for the rest.
void embed_shared(Backend& backend, const ModelSpec& spec, const Weights& weights, const Exchange& exchange, Embed op) {
  if (op.virtual_tokens.data == nullptr || spec.world.rank > 0) op.virtual_tokens = weights.zero_row;
  const IdRange ids = ids_of(spec);
  exchange.collectives->localize({.tokens = op.batch.tokens,
                                  .out = exchange.tokens,
                                  .num_tokens = op.batch.num_tokens,
                                  .first_id = ids.first,
                                  .num_ids = ids.count,
                                  .vocab_size = spec.vocab_size,
                                  .num_virtual = op.virtual_tokens.num_rows - 1});
  op.batch.tokens = exchange.tokens;
  backend.embed(op);
  exchange.collectives->all_reduce(op.residual);
}

// Only the residual travels, so the stage adds its last deltas itself. The norm's output is not used.
void hand_on(Backend& backend, const Weights& weights, const Activations& activations, int32_t num_tokens) {
  AddNorm op = close_layer(weights, activations, static_cast<int32_t>(weights.layers.size()), num_tokens);
  op.norm = weights.layers.back().attention_norm;
  op.out = activations.normed.plain.first_rows(num_tokens);
  backend.add_norm(op);
  activations.exchange.collectives->send(op.residual);
}

}  // namespace

Activations carve_activations(Workspace& workspace, const ModelSpec& spec, DType dtype, const StepLimits& limits,
                              int32_t max_adapter_rank) {
  const int32_t num_tokens = limits.max_tokens;
  const int32_t num_sorted = num_tokens * spec.experts.num_chosen;
  const int32_t num_samples = spec.world.is_last_stage() ? std::max(limits.max_samples, limits.max_slices) : 0;
  const Heads heads = spec.heads;
  const Needs dense = needs_of(spec, false);
  const Needs experts = needs_of(spec, true);
  const auto take_angles = [&](const Rope& rope) {
    return workspace.take_matrix(DType::fp32, num_tokens, 2 * static_cast<int32_t>(rope.frequencies.size()));
  };
  const auto take_input = [&](int32_t num_rows, int32_t width, bool with_codes) {
    return ProjectionInput{workspace.take_matrix(dtype, num_rows, width),
                           workspace.take_matrix(DType::fp8, num_rows, with_codes ? width : 0),
                           workspace.take<float>(with_codes ? num_rows : 0)};
  };
  return {
      .residual = workspace.take_matrix(DType::fp32, num_tokens, spec.width),
      .angles = take_angles(spec.rope),
      .local_angles = take_angles(spec.local_rope),
      .normed = take_input(num_tokens, spec.width, dense.codes.qkv || dense.codes.mlp_in),
      .qkv = workspace.take_matrix(dtype, num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size),
      .mixed = take_input(num_tokens, heads.num_query * heads.size, dense.codes.attention_out),
      .hidden = take_input(num_tokens, dense.hidden_width, dense.codes.mlp_out),
      .delta = workspace.take_matrix(dtype, num_tokens, spec.width),
      .parallel_delta = workspace.take_matrix(dtype, num_tokens, spec.parallel ? spec.width : 0),
      .router_logits = workspace.take_matrix(DType::fp32, num_tokens, spec.experts.count),
      .routing = {.num_experts = spec.experts.count,
                  .num_chosen = spec.experts.num_chosen,
                  .offsets = workspace.take<int32_t>(num_sorted > 0 ? spec.experts.count + 1 : 0),
                  .rows = workspace.take<int32_t>(num_sorted),
                  .shares = workspace.take<float>(num_sorted)},
      .expert_in = take_input(num_sorted, spec.width, experts.codes.mlp_in),
      .expert_hidden = take_input(num_sorted, experts.hidden_width, experts.codes.mlp_out),
      .expert_out = workspace.take_matrix(dtype, num_sorted, spec.width),
      .low = workspace.take_matrix(DType::fp32, num_tokens, 3 * max_adapter_rank),
      .addend = workspace.take_matrix(dtype, num_tokens, max_adapter_rank > 0 ? dense.max_outputs : 0),
      .sampled = workspace.take_matrix(dtype, num_samples, spec.width),
      .logits = workspace.take_matrix(DType::fp32, num_samples, spec.vocab_size),
      .exchange = carve_exchange(workspace, spec, dtype, num_tokens, num_samples),
  };
}

LastMlp cheapest_last_mlp(const ModelSpec& spec, const Batch& batch, const StepAdapters& adapters) {
  const bool is_plain = !spec.parallel && !spec.shared_norm && spec.carry == 0 && !spec.layers.back().has_experts &&
                        adapters.layers.empty();
  const bool saves_much = batch.num_tokens >= 2 * batch.num_samples + 8;
  return is_plain && saves_much && spec.world.is_last_stage() ? LastMlp::samples : LastMlp::all_tokens;
}

void forward(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
             std::span<const KvLayer> cache, const Batch& batch, const StepAdapters& adapters, LastMlp last_mlp) {
  embed_tokens(backend, spec, weights, activations, batch, adapters);
  for (int32_t index = 0; index < spec.num_layers; ++index) {
    LayerPass(backend, spec, weights, activations, index, batch, adapters, {})
        .run(cache[index], index + 1 == spec.num_layers ? last_mlp : LastMlp::all_tokens);
  }
  const int32_t num_rows = last_mlp == LastMlp::samples ? batch.num_samples : batch.num_tokens;
  if (spec.world.tp > 1 && num_rows > 0)
    activations.exchange.collectives->all_reduce(activations.delta.first_rows(num_rows));
  if (!spec.world.is_last_stage()) {
    hand_on(backend, weights, activations, batch.num_tokens);
  } else if (batch.num_samples > 0) {
    compute_logits(backend, weights, activations, batch, batch.sampled_from, batch.num_samples, last_mlp);
  }
}

void embed_tokens(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
                  const Batch& batch, const StepAdapters& adapters) {
  const Embed op{.table = weights.token_table,
                 .position_table = weights.position_table,
                 .batch = batch,
                 .residual = activations.residual.first_rows(batch.num_tokens),
                 .scale = spec.embedding_scale,
                 .virtual_tokens = adapters.virtual_tokens};
  if (!spec.world.is_first_stage()) {
    activations.exchange.collectives->receive(op.residual);
  } else if (spec.world.tp > 1) {
    embed_shared(backend, spec, weights, activations.exchange, op);
  } else {
    backend.embed(op);
  }
  const auto compute_angles = [&](const RopeTable& table, const Rope& rope, const Matrix& angles) {
    if (table.frequencies == nullptr) return;
    backend.rope_angles({.frequencies = table.frequencies,
                         .batch = batch,
                         .out = angles.first_rows(batch.num_tokens),
                         .magnitude = rope.magnitude,
                         .long_frequencies = table.long_frequencies,
                         .two_positions = spec.two_positions});
  };
  compute_angles(weights.rope, spec.rope, activations.angles);
  compute_angles(weights.local_rope, spec.local_rope, activations.local_angles);
}

void forward_layer(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
                   int32_t index, const KvLayer& cache, const Batch& batch, const StepAdapters& adapters,
                   const LayerWatcher& watcher) {
  LayerPass(backend, spec, weights, activations, index, batch, adapters, watcher).run(cache);
}

void compute_logits(Backend& backend, const Weights& weights, const Activations& activations, const Batch& batch,
                    const int32_t* from, int32_t count, LastMlp last_mlp) {
  AddNorm last = close_layer(weights, activations, static_cast<int32_t>(weights.layers.size()), batch.num_tokens);
  last.norm = weights.final_norm;
  last.gather = from;
  last.delta_is_gathered = last_mlp == LastMlp::samples;
  last.out = activations.sampled.first_rows(count);
  backend.add_norm(last);
  const Exchange& exchange = activations.exchange;
  const bool is_shared = exchange.logits.data != nullptr;
  Matrix own = (is_shared ? exchange.logits : activations.logits).first_rows(count);
  own.num_columns = weights.head.num_outputs;
  backend.linear(
      {.in = last.out, .weight = weights.head, .bias = weights.head_bias, .out = own, .soft_cap = weights.logit_cap});
  if (!is_shared) return;
  exchange.collectives->gather({.part = exchange.logits.first_rows(count),
                                .whole = activations.logits.first_rows(count),
                                .scratch = exchange.scratch});
}

}  // namespace tessera
