// The arguments of each fused operation of the forward pass. Every pointer is to the back end's memory. Matrices hold
// the back end's activation type unless a comment says otherwise, with one row for each of the batch's tokens.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "ops/batch.h"
#include "ops/quantization.h"
#include "tessera/heads.h"

namespace tessera {

// A [num_outputs, num_inputs] matrix, or one for each expert, packed as its back end likes. Embedding tables are
// weights too, so a tied head is stored once; they are never quantized.
struct Weight {
  void* data = nullptr;
  DType dtype = DType::bf16;  // the model's, even if this weight is quantized
  int32_t num_outputs = 0;
  int32_t num_inputs = 0;
  bool gated = false;  // the first half of the outputs are gates for the second half
  Quantization quantization;
  int32_t num_experts = 1;  // while packing, expert e's rows are numbered from e * num_outputs
};

// One layer's keys and values: [num_pages][key, value][kv head][page_size][head size]. Only `rope_store` and
// `attention` look inside a page, so a back end may order it otherwise. Slots never written may hold anything.
// In fp8, element = code * the layer's scale. In int8, each key and each value has its own fp32 symmetric_scale(),
// which the page holds too.
struct KvLayer {
  void* data = nullptr;
  DType dtype = DType::bf16;
  int32_t num_pages = 0;
  int32_t group = 0;  // which of a sequence's page tables this layer uses
  float key_scale = 1;
  float value_scale = 1;
};

constexpr int64_t kv_page_bytes(Heads heads, int32_t page_size, DType dtype) {
  return int64_t{2} * heads.num_kv * page_size * (heads.size * size_of(dtype) + (dtype == DType::int8 ? 4 : 0));
}

// residual[t] = scale * table[token t], plus position_table[position t] if that has data. An id from
// table.num_outputs on reads row (id - table.num_outputs) of `virtual_tokens` in place of the table, unscaled.
struct Embed {
  Weight table;
  Weight position_table;
  Batch batch;
  Matrix residual;  // fp32
  float scale = 1;
  Matrix virtual_tokens;  // fp32, optional
};

enum class NormKind : uint8_t { rms, layer };

struct Norm {
  NormKind kind = NormKind::rms;
  const float* gain = nullptr;
  const float* bias = nullptr;  // optional
  float epsilon = 0;
};

// residual += delta_norm(delta) + second_delta, then out = norm(residual). With `gather`, row i of out comes from row
// gather[i] of the rest, and the residual is left as it was.
struct AddNorm {
  Matrix residual;  // fp32
  Matrix delta;     // optional
  Norm norm;
  const int32_t* gather = nullptr;
  Matrix out;
  QuantizedRows quantized;         // of `out`
  Norm delta_norm;                 // RMS without a bias; optional
  Matrix second_delta;             // optional, and only with `delta`
  float carry = 0;                 // if not 0, the residual ends as carry * out, unrounded; not with `gather`
  bool delta_is_gathered = false;  // `delta` has a row for each of out's
};

enum class Activation : uint8_t { none, silu, gelu_tanh, gelu_erf };

// Where a step's tokens go among a layer's experts. Each token that is not padding takes `num_chosen` rows of a sorted
// matrix, in which rows are ordered by expert and then by token.
struct Routing {
  int32_t num_experts = 0;
  int32_t num_chosen = 0;
  int32_t* offsets = nullptr;  // [num_experts + 1]: the first row of each expert, then the number of rows in use
  int32_t* rows = nullptr;     // [tokens][num_chosen], from the likeliest expert down; -1 for padding
  float* shares = nullptr;     // [tokens][num_chosen]
};

// out = activation(in * weight^T + bias + addend). With a gated weight, out = activation(first half) * second half.
struct Linear {
  Matrix in;
  Weight weight;
  const float* bias = nullptr;  // [num_outputs], optional
  Activation activation = Activation::none;
  Matrix out;  // may be fp32, for logits
  // Read in place of `in` if the weight takes InputCodes.
  QuantizedRows quantized_in;
  QuantizedRows quantized;  // of `out`
  Matrix addend;            // [num_outputs] wide, optional
  // [num_inputs], optional: the weight's column i multiplies the input's column input_order[i].
  const int32_t* input_order = nullptr;
  float soft_cap = 0;  // if not 0, the activation is soft_cap * tanh(x / soft_cap); `activation` is then none
  // A Routing's offsets, if the weight has experts: each multiplies its own rows. Rows not in use may hold anything,
  // before and after. No bias, addend or input order.
  const int32_t* expert_offsets = nullptr;
};

// Chooses each token's experts: the largest logits, with ties going to the lower number. Their shares are the softmax
// over all experts or, if `renormalize`, over the chosen ones. Then copies each token's row of `in` to its rows of
// `out`. Logits that are not finite still choose distinct experts.
struct Route {
  Matrix logits;  // fp32
  bool renormalize = false;
  Batch batch;
  Routing routing;
  Matrix in;
  Matrix out;               // sorted: num_chosen rows for each of the batch's tokens
  QuantizedRows quantized;  // of `out`
};

// out[t] = the sum of share * in[row] over the token's experts, in their order; 0 for padding.
struct Combine {
  Matrix in;  // sorted
  Routing routing;
  Matrix out;
};

// One projection's low-rank updates for every adapter, as row-major arrays of the model's type. The projection's
// outputs fall in up to three parts (queries, keys and values, say), each with its own `rank` rows of `down`.
struct AdapterWeights {
  const void* down = nullptr;  // [adapter][part][rank][num_inputs]
  const void* up = nullptr;    // [adapter][num_outputs][rank], already scaled
  DType dtype = DType::bf16;
  int32_t rank = 0;  // a multiple of 8; adapters of lower rank, or that lack a part, are filled with zeros
  int32_t num_parts = 1;
  int32_t part_ends[3] = {};  // in outputs; the last part's is the number of outputs
};

// out[t] = up * (down * in[t]) with the adapter of token t's slice, or 0 if it has none: a Linear's addend.
struct Adapt {
  Matrix in;
  AdapterWeights weights;
  Batch batch;
  Matrix low;  // fp32 scratch, num_parts * rank wide
  Matrix out;
};

// out[t] = magnitude * cos(position t * frequencies), followed by the sines. The product is rounded to fp32, as
// transformers does.
struct RopeAngles {
  const float* frequencies = nullptr;  // [out.num_columns / 2]
  Batch batch;
  Matrix out;  // fp32, as wide as the rotated part of a head
  float magnitude = 1;
  const float* long_frequencies = nullptr;  // used by slices that are `long_context`; optional
  // For a slice with a prefix of n keys, the first half of the frequencies take min(position, n - 1), and the second
  // half take max(position - n + 1, 0).
  bool two_positions = false;
};

// RMS-normalises each query and key head if it has a gain, and rotates its first angles.num_columns elements if there
// are angles. Those fall in blocks of 2 * pair_distance, in each of which element i is paired with i + pair_distance;
// pairs take the angles in order. Queries are updated in place; keys and values go to their slots.
struct RopeStore {
  Matrix qkv;  // all query heads, then all key heads, then all value heads
  Heads heads;
  Matrix angles;    // from `rope_angles`, optional
  Norm query_norm;  // gain: [head size], optional
  Norm key_norm;
  KvLayer cache;
  Batch batch;
  int32_t pair_distance = 0;  // 0 is half the rotated part; 1 interleaves
};

// Causal attention of each slice's queries over its pages, which already hold the slice's own keys and values. A score
// is scale * query . key, then capped, then given its slope. Padding rows of `out` may be left as they were.
struct Attention {
  Matrix qkv;
  Heads heads;
  float scale = 1;
  KvLayer cache;
  Batch batch;
  Matrix out;
  QuantizedRows quantized;  // of `out`
  // If not 0, a query sees only this many keys, its own included, and the entries of pages that lie wholly before the
  // window of the slice's first query must not be followed. One of the Workload's.
  int32_t window = 0;
  float soft_cap = 0;             // if not 0, score = soft_cap * tanh(score / soft_cap)
  const float* slopes = nullptr;  // [query heads], optional: score += slope * (key's position - query's)
};

// Copies whole pages in each of `num_caches` caches that lie `cache_stride_bytes` apart. No page is written twice, and
// none is both read and written.
struct CopyPages {
  void* first_cache = nullptr;
  int32_t num_caches = 0;
  int64_t cache_stride_bytes = 0;
  int64_t page_bytes = 0;          // a multiple of 16 on a GPU
  const int32_t* pairs = nullptr;  // [num_copies][from, to]
  int32_t num_copies = 0;
};

}  // namespace tessera
