// The architecture of a model: everything that the forward pass and the memory plan need to know.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "ops/operations.h"

namespace tessera {

struct TensorNames;

struct ModelSpec {
  std::string family;                  // config.json's model_type
  const TensorNames* names = nullptr;  // static
  DType stored_dtype = DType::fp32;    // as config.json declares it

  int32_t vocab_size = 0;
  int32_t max_context = 0;
  int32_t num_layers = 0;
  int32_t width = 0;  // of the residual
  int32_t mlp_width = 0;
  Heads heads;
  float attention_scale = 1;

  NormKind norm = NormKind::rms;  // layer norms have biases
  float norm_epsilon = 0;
  Activation activation = Activation::silu;
  bool gated_mlp = false;
  bool head_norms = false;  // of each query and key head
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;

  std::vector<float> rope_frequencies;  // [heads.size / 2]; empty where positions are a learned table
};

// Reads the folder's config.json. Throws an Error that names any setting that is wrong or not supported.
ModelSpec read_model_spec(const std::filesystem::path& folder);

}  // namespace tessera
