// Where each tensor of a checkpoint goes. Sizing, checking, counting and loading all read this one description.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"
#include "model/parameters.h"
#include "model/spec.h"

namespace tessera {

// Consecutive outputs of a checkpoint's module that stay consecutive in the model.
struct RowRun {
  int32_t stored_row = 0;
  int32_t row = 0;  // expert e's are numbered from e * num_outputs
  int32_t count = 0;
};

int32_t count_rows(std::span<const RowRun> runs);

// A checkpoint's matrix, which fills some rows of a weight. The slots of one weight follow one another.
struct MatrixSlot {
  std::string module;          // "model.layers.0.self_attn.q_proj"
  std::string name;            // of the plain tensor
  std::vector<int64_t> shape;  // of the plain tensor: [num_rows, inputs], unless transposed or a stack of experts
  Weight weight;
  int32_t num_rows = 0;  // as stored, as are the next two
  int32_t num_inputs = 0;
  Quantization stored_quantization;
  // Cover the stored rows that this rank holds, in order. One slot of each weight has a run that starts at row 0.
  std::vector<RowRun> runs;
  int32_t first_input = 0;  // the stored column at which the weight's begin
  bool transposed = false;

  // In the Layout's weights. Null for embeddings, the head and routers, which are never quantized or adapted.
  Projection* projection = nullptr;
  int32_t layer = 0;  // with `projection`, as is the next
  Site site = Site::qkv;
};

// A checkpoint's gain or bias: data[run.row + i] = stored[run.stored_row + i] + offset.
struct VectorSlot {
  std::string name;
  float* data = nullptr;
  int32_t size = 0;
  float neutral = 0;  // the value in `data` with which it changes nothing
  float offset = 0;
  std::vector<RowRun> runs;  // cover `data`
};

// Values that come from the spec, and not from a tensor.
struct ConstantSlot {
  float* data = nullptr;
  std::vector<float> values;
};

struct Layout {
  Weights weights;  // without `memory`
  std::vector<MatrixSlot> matrices;
  std::vector<VectorSlot> vectors;
  std::vector<ConstantSlot> constants;
  std::vector<std::string> layer_scopes;  // how the names of each layer's tensors begin: "model.layers.0."
  int64_t bytes = 0;
};

// Carves the weights from `base`, or only measures if that is null. Without a back end, only names, shapes and formats
// are valid. Names carry the family's prefix.
Layout lay_out(const ModelSpec& spec, const Backend* backend = nullptr, DType dtype = DType::fp32,
               void* base = nullptr);

// A projection's weight, with its format but no data or type.
Weight shape_of(const ModelSpec& spec, const LayerSpec& layer, Site site);

// Each projection's slots: one for each module that is joined in it.
std::vector<std::span<const MatrixSlot>> slots_by_projection(const Layout& layout);

// Sets the format of each projection to what `choose` makes of its slots.
void choose_formats(ModelSpec& spec, const std::function<ProjectionFormat(std::span<const MatrixSlot>)>& choose);

// Where a family is saved in several ways, makes the spec's names those of these tensors.
void choose_tensor_names(ModelSpec& spec, const Safetensors::Table& tensors);

// Whether a checkpoint may hold this tensor though no slot names it.
bool is_ignored_tensor(const ModelSpec& spec, std::string_view name);

}  // namespace tessera
