#include "model/forward.h"

namespace tessera {
namespace {

Linear project(const Matrix& in, const Projection& projection, const Matrix& out,
               Activation activation = Activation::none) {
  return {.in = in, .weight = projection.weight, .bias = projection.bias, .activation = activation, .out = out};
}

}  // namespace

Activations carve_activations(Workspace& workspace, const ModelSpec& spec, DType dtype, const StepLimits& limits) {
  const int32_t num_tokens = limits.max_tokens;
  const Heads heads = spec.heads;
  return {
      .residual = workspace.take_matrix(DType::fp32, num_tokens, spec.width),
      .angles = workspace.take_matrix(DType::fp32, num_tokens, spec.rope_frequencies.empty() ? 0 : heads.size),
      .normed = workspace.take_matrix(dtype, num_tokens, spec.width),
      .qkv = workspace.take_matrix(dtype, num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size),
      .mixed = workspace.take_matrix(dtype, num_tokens, heads.num_query * heads.size),
      .hidden = workspace.take_matrix(dtype, num_tokens, spec.mlp_width),
      .delta = workspace.take_matrix(dtype, num_tokens, spec.width),
      .sampled = workspace.take_matrix(dtype, limits.max_slices, spec.width),
      .logits = workspace.take_matrix(DType::fp32, limits.max_slices, spec.vocab_size),
  };
}

void forward(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
             std::span<const KvLayer> cache, const Batch& batch) {
  const Matrix x = activations.residual.first_rows(batch.num_tokens);
  const Matrix angles = activations.angles.first_rows(batch.num_tokens);
  const Matrix normed = activations.normed.first_rows(batch.num_tokens);
  const Matrix qkv = activations.qkv.first_rows(batch.num_tokens);
  const Matrix mixed = activations.mixed.first_rows(batch.num_tokens);
  const Matrix hidden = activations.hidden.first_rows(batch.num_tokens);
  const Matrix delta = activations.delta.first_rows(batch.num_tokens);

  backend.embed(
      {.table = weights.token_table, .position_table = weights.position_table, .batch = batch, .residual = x});
  if (weights.rope_frequencies != nullptr) {
    backend.rope_angles({.frequencies = weights.rope_frequencies, .batch = batch, .out = angles});
  }

  // Each block leaves its result in `delta`, and the next norm adds it to the residual.
  for (size_t index = 0; index < weights.layers.size(); ++index) {
    const LayerWeights& layer = weights.layers[index];
    backend.add_norm(
        {.residual = x, .delta = index > 0 ? delta : Matrix{}, .norm = layer.attention_norm, .out = normed});
    backend.linear(project(normed, layer.qkv, qkv));
    backend.rope_store({.qkv = qkv,
                        .heads = spec.heads,
                        .angles = angles,
                        .query_norm = layer.query_norm,
                        .key_norm = layer.key_norm,
                        .cache = cache[index],
                        .batch = batch});
    backend.attention({.qkv = qkv,
                       .heads = spec.heads,
                       .scale = spec.attention_scale,
                       .cache = cache[index],
                       .batch = batch,
                       .out = mixed});
    backend.linear(project(mixed, layer.attention_out, delta));

    backend.add_norm({.residual = x, .delta = delta, .norm = layer.mlp_norm, .out = normed});
    backend.linear(project(normed, layer.mlp_in, hidden, spec.activation));
    backend.linear(project(hidden, layer.mlp_out, delta));
  }

  if (batch.num_samples > 0)
    compute_logits(backend, weights, activations, batch, batch.sampled_from, batch.num_samples);
}

void compute_logits(Backend& backend, const Weights& weights, const Activations& activations, const Batch& batch,
                    const int32_t* from, int32_t count) {
  const Matrix sampled = activations.sampled.first_rows(count);
  backend.add_norm({.residual = activations.residual.first_rows(batch.num_tokens),
                    .delta = activations.delta.first_rows(batch.num_tokens),
                    .norm = weights.final_norm,
                    .gather = from,
                    .out = sampled});
  backend.linear({.in = sampled, .weight = weights.head, .out = activations.logits.first_rows(count)});
}

}  // namespace tessera
