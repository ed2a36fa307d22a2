// The architecture of a model: everything that the forward pass and the memory plan need to know.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/quantization_plan.h"
#include "model/world.h"
#include "ops/backend.h"
#include "tessera/model_config.h"

namespace tessera {

struct TensorNames;

// The four projections of a layer. With experts, the last two are theirs.
enum class Site : uint8_t { qkv, attention_out, mlp_in, mlp_out };
inline constexpr Site sites[] = {Site::qkv, Site::attention_out, Site::mlp_in, Site::mlp_out};

template <class T>
struct PerSite {
  T qkv;
  T attention_out;
  T mlp_in;
  T mlp_out;

  T& operator[](Site site) { return this->*members[static_cast<int>(site)]; }
  const T& operator[](Site site) const { return this->*members[static_cast<int>(site)]; }

 private:
  static constexpr T PerSite::* members[] = {&PerSite::qkv, &PerSite::attention_out, &PerSite::mlp_in,
                                             &PerSite::mlp_out};
};

struct ProjectionFormat {
  Quantization quantization;
  bool ordered = false;  // has an input order

  bool operator==(const ProjectionFormat&) const = default;
};

struct LayerSpec {
  int32_t window = 0;  // keys that a query sees, its own included; 0 is all
  bool local_rope = false;
  bool has_experts = false;
  PerSite<ProjectionFormat> formats;
};

struct Rope {
  std::vector<float> frequencies;       // one for each rotated pair of a head's elements; empty without RoPE
  std::vector<float> long_frequencies;  // LongRoPE's second set
  float magnitude = 1;
};

struct ModelSpec : ModelConfig {
  const TensorNames* names = nullptr;  // static
  std::string notice;                  // a sentence that whoever loads the model should see, or empty
  QuantizationPlan quantization;       // from which the layers' formats come
  std::vector<LayerSpec> layers;       // [num_layers]; at most one window besides 0, until `limit_attention`

  float embedding_scale = 1;
  float attention_scale = 1;
  float attention_cap = 0;  // a soft cap; 0 is none
  float logit_cap = 0;      // likewise
  float carry = 0;          // if not 0, a block adds to this multiple of its normed input, not to its input

  NormKind norm = NormKind::rms;  // layer norms have biases
  float norm_epsilon = 0;
  float gain_offset = 0;  // added to every gain that a checkpoint stores
  Activation activation = Activation::silu;
  bool gated_mlp = false;
  bool head_norms = false;    // of each query and key head
  bool output_norms = false;  // of what attention and the MLP add to the residual
  bool parallel = false;      // the MLP reads the layer's input, as attention does
  bool shared_norm = false;   // and through the same norm
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool head_bias = false;
  bool tied_head = false;

  // Positions come from one of these three.
  bool position_table = false;
  std::vector<float> slopes;  // ALiBi's, for each query head
  Rope rope;

  Rope local_rope;            // in place of `rope`, for the layers that ask
  int32_t pair_distance = 0;  // as in RopeStore
  // With long frequencies: a sequence of more tokens than this is `long_context` from its first. Otherwise 0.
  int32_t short_context = 0;

  // A shard counts only its own layers, heads and feed-forward columns, but the whole vocabulary. See shard.h.
  World world;
  std::shared_ptr<const ModelSpec> whole;  // null unless this is a shard
  int32_t first_layer = 0;                 // among the whole model's

  const ModelSpec& whole_model() const { return whole ? *whole : *this; }
};

// Reads the folder's config.json. Throws an Error that names any setting that is wrong or not supported.
ModelSpec read_model_spec(const std::filesystem::path& folder, const QuantizeOptions& options = {});

// Leaves no layer with a window wider than this.
void limit_attention(ModelSpec& spec, int32_t window);

// The model's part of a Workload: all but the types, the page size and the limits. Its `windows` are in the order in
// which layers first use them; if all layers have one window, so do both entries.
Workload workload_of(const ModelSpec& spec);

}  // namespace tessera
