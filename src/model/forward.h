// The one forward pass, for every family and back end.
#pragma once

#include <span>

#include "base/workspace.h"
#include "model/spec.h"
#include "model/weights.h"
#include "ops/backend.h"

namespace tessera {

// Room for the largest step: a row for each token, unless a comment says otherwise.
struct Activations {
  Matrix residual;  // fp32
  Matrix angles;    // fp32; null without RoPE
  Matrix normed;
  Matrix qkv;
  Matrix mixed;
  Matrix hidden;
  Matrix delta;    // what attention or the MLP adds to the residual
  Matrix sampled;  // a row for each slice
  Matrix logits;   // fp32, a row for each slice and a column for each id
};

// `dtype` is the back end's activation type.
Activations carve_activations(Workspace& workspace, const ModelSpec& spec, DType dtype, const StepLimits& limits);

// Enqueues a prepared batch through the model, with one KvLayer for each layer. Sample i's logits end up in row i of
// `activations.logits`. Calls only operations, so it can run inside Backend::run_graph.
void forward(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
             std::span<const KvLayer> cache, const Batch& batch);

// The end of `forward`, which may be run again after it: row i of `activations.logits` gets the logits that follow the
// batch's token from[i]. `from` is in the back end's memory, and `count` is at most the number of rows.
void compute_logits(Backend& backend, const Weights& weights, const Activations& activations, const Batch& batch,
                    const int32_t* from, int32_t count);

}  // namespace tessera
