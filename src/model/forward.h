// The one forward pass, for every family and back end.
#pragma once

#include <functional>
#include <span>

#include "base/workspace.h"
#include "model/adapters.h"
#include "model/spec.h"
#include "model/weights.h"
#include "ops/backend.h"
#include "ops/collectives.h"

namespace tessera {

// The input of a projection, with room for its 8-bit copy if some layer's weight takes InputCodes.
struct ProjectionInput {
  Matrix plain;
  Matrix codes;
  float* scales = nullptr;
};

// What a shard needs to work with the other ranks. All but the collectives is null unless ranks share its layers.
struct Exchange {
  Collectives* collectives = nullptr;  // not carved
  int32_t* tokens = nullptr;           // rows of its part of the embedding table
  Matrix logits;                       // of its ids, padded
  Matrix inputs;                       // of the whole of a projection whose inputs have an order
  std::byte* scratch = nullptr;        // for gathering either of those
};

// Room for the largest step: a row for each token, unless a comment says otherwise. What a model does not need is null.
struct Activations {
  Matrix residual;      // fp32
  Matrix angles;        // fp32
  Matrix local_angles;  // fp32
  ProjectionInput normed;
  Matrix qkv;
  ProjectionInput mixed;
  ProjectionInput hidden;
  Matrix delta;           // what attention or the MLP adds to the residual
  Matrix parallel_delta;  // attention's, where the MLP runs beside it

  Matrix router_logits;  // fp32
  Routing routing;
  ProjectionInput expert_in;  // sorted, as are the next two
  ProjectionInput expert_hidden;
  Matrix expert_out;

  Matrix low;  // fp32, for adapters, as is the next
  Matrix addend;

  Matrix sampled;  // a row for each sample
  Matrix logits;   // fp32, a row for each sample and a column for each id

  Exchange exchange;
};

// `dtype` is the back end's activation type. There are at least as many rows of logits as slices.
Activations carve_activations(Workspace& workspace, const ModelSpec& spec, DType dtype, const StepLimits& limits,
                              int32_t max_adapter_rank = 0);

// Nothing reads the last layer's MLP but the logits, so a step that scores no prompt may run it on its samples alone.
enum class LastMlp : uint8_t { all_tokens, samples };

// The second, if the model allows it and it saves much.
LastMlp cheapest_last_mlp(const ModelSpec& spec, const Batch& batch, const StepAdapters& adapters);

// Enqueues a prepared batch through the model, with one KvLayer for each layer, whose scales come from the weights.
// Sample i's logits end up in row i of `activations.logits`. Calls only operations, so it can run inside
// Backend::run_graph. A stage of a pipeline takes the residual from the one before; only the last has logits.
void forward(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
             std::span<const KvLayer> cache, const Batch& batch, const StepAdapters& adapters = {},
             LastMlp last_mlp = LastMlp::all_tokens);

// Lets calibration see a layer's activations, on a back end that has done each operation when it returns. Optional.
struct LayerWatcher {
  std::function<void(Site, const Linear&)> before_linear;
  std::function<void(const RopeStore&)> before_store;
};

// The parts of `forward`, for those that take a layer at a time. One layer hands the next its residual, its two deltas
// and the angles, all of which but the angles it overwrites.
void embed_tokens(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
                  const Batch& batch, const StepAdapters& adapters = {});
void forward_layer(Backend& backend, const ModelSpec& spec, const Weights& weights, const Activations& activations,
                   int32_t index, const KvLayer& cache, const Batch& batch, const StepAdapters& adapters = {},
                   const LayerWatcher& watcher = {});

// The end of `forward`, which may be run again after it: row i of `activations.logits` gets the logits that follow the
// batch's token from[i]. `from` is in the back end's memory, and `count` is at most the number of rows. After
// LastMlp::samples, they must be the batch's samples.
void compute_logits(Backend& backend, const Weights& weights, const Activations& activations, const Batch& batch,
                    const int32_t* from, int32_t count, LastMlp last_mlp = LastMlp::all_tokens);

}  // namespace tessera
