// A model's weights in a back end's memory: how much room they need, and the two ways to fill them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/quantization_plan.h"
#include "checkpoint/safetensors.h"
#include "model/layout.h"
#include "model/parameters.h"
#include "model/spec.h"
#include "ops/backend.h"
#include "tessera/progress.h"

namespace tessera {

// A checkpoint whose tensors are exactly those that its spec needs.
struct Checkpoint {
  ModelSpec spec;
  Safetensors files;
  std::string source;  // names it in errors

  // Finds a layout's tensor as transformers would: with or without the family's prefix, and a tied table under the
  // head's name. Null if there is none.
  const StoredTensor* find(std::string_view name) const;
};

// Gives each of the spec's projections the format that `spec.quantization` has for its modules.
void apply_quantization(ModelSpec& spec);

// Throws an Error that names a missing, misshapen or unused tensor. Plan memory with the spec that this returns: as in
// transformers, a head that config.json ties is untied if the files hold a different one.
Checkpoint open_checkpoint(const std::filesystem::path& folder, const QuantizeOptions& options = {});

// How the names of a layer's KV scales begin: "model.layers.0.self_attn."
std::string attention_scope(const ModelSpec& spec, const Layout& layout, int32_t index);

int64_t count_parameters(const ModelSpec& spec);

// The size of the one allocation that `load_weights` or `random_weights` makes.
int64_t weights_bytes(const ModelSpec& spec, const Backend& backend, DType dtype);

Weights load_weights(const Checkpoint& checkpoint, Backend& backend, DType dtype, const Progress& progress = {});

// The parts of `load_weights`, for those that take a layer at a time: all but the matrices, then one plain matrix.
Layout load_vectors(const Checkpoint& checkpoint, Backend& backend, DType dtype);
void load_plain_matrix(const Checkpoint& checkpoint, Backend& backend, const MatrixSlot& slot,
                       const std::function<void(int64_t bytes)>& on_read = {});

// The same on every call: matrices of deviation 0.02, gains of 1 and biases of 0.
Weights random_weights(const ModelSpec& spec, Backend& backend, DType dtype);

}  // namespace tessera
