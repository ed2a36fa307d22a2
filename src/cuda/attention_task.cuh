// What the attention kernels share: which queries a block takes, which keys they see, and where their results go.
#pragma once

#include "cuda/online_softmax.cuh"

namespace tessera::cuda {

struct AttentionParameters {
  Attention op;  // without `out.data` if only codes are wanted
  AttentionWork work;
  AttentionLists lists;
  QueryTiling tiling;
  StripLayout strips;  // of an 8-bit cache
  // Scores stay in the units of the product of a query and a key, until the softmax multiplies them by this.
  float scale;
  float value_scale;
  InputCodes codes;  // that the kernel writes to `op.quantized`
  float inverse_code_scale;
};

// With the tiling of prefills.
inline AttentionParameters attention_parameters(const Attention& op, const AttentionWork& work) {
  const bool is_fp8 = op.cache.dtype == DType::fp8;
  AttentionParameters p{.op = op,
                        .work = work,
                        .lists = work.lists_of(op.window),
                        .tiling = work.prefill,
                        .strips = StripLayout::of(op.heads, op.batch.page_size, op.cache.dtype),
                        .scale = op.scale * log2_e * (is_fp8 ? op.cache.key_scale : 1),
                        .value_scale = is_fp8 ? op.cache.value_scale : 1};
  // No block sees a whole row of the output, so only codes of a fixed scale can be made on the way out.
  if (op.quantized.codes.data != nullptr && op.quantized.fixed_scale != 0) {
    p.codes = op.quantized.codes.dtype == DType::fp8 ? InputCodes::fp8 : InputCodes::int8;
    p.inverse_code_scale = 1 / op.quantized.fixed_scale;
    if (!op.quantized.keep_plain) p.op.out.data = nullptr;
  }
  return p;
}

// Each enqueues one kernel, on the parameters' list of prefills or decodes.
template <Half T>
void enqueue_flash_attention(Queue& queue, const AttentionParameters& p);
// With a `store`, it does that operation's work first.
void enqueue_halves_decode(Queue& queue, const AttentionParameters& p, const RopeStore* store);
void enqueue_codes_decode(Queue& queue, const AttentionParameters& p);

// Calls `function.operator()<size>()` with the size that the kernels run these heads as.
template <class Function>
void with_head_size(Heads heads, Function function) {
  switch (padded_head_size(heads.size)) {
    case 64:
      return function.template operator()<64>();
    case 128:
      return function.template operator()<128>();
    default:
      return function.template operator()<256>();
  }
}

// An item, for one part of the heads.
struct AttentionTask : AttentionItem {
  int32_t kv_head, first_head, num_heads;

  __device__ AttentionTask(const AttentionItem& item, const QueryTiling& tiling, int index)
      : AttentionItem(item), kv_head(index), first_head(index * tiling.group), num_heads(tiling.group) {
    part = index;
    if (tiling.parts_in_group == 1) return;
    kv_head = part / tiling.parts_in_group;
    const int skipped = part % tiling.parts_in_group * tiling.heads;
    first_head = kv_head * tiling.group + skipped;
    num_heads = min(tiling.heads, tiling.group - skipped);
  }

  __device__ int page_of(const Attention& op, int key) const {
    return op.batch.pages[op.batch.page_index(first_page, key / op.batch.page_size, op.cache.group)];
  }

  // A deterministic task may begin with a granule that no query sees. Its page may be gone, so zeros stand in for it.
  __device__ bool is_behind_window(const Attention& op, int key) const {
    return op.window > 0 && (key | (key_granule - 1)) <= position - op.window;
  }

  // Keys from earlier steps can stream in under the kernels before this one.
  __device__ void wait_for_keys(int end) const {
    if (end > num_old_keys) wait_for_previous_kernel();
  }
};

inline dim3 decode_grid(const AttentionParameters& p) { return dim3(p.tiling.num_parts, p.work.decode_shares); }

template <bool decode, class Visit>
__device__ inline void for_each_task(const AttentionParameters& p, Visit visit) {
  for (int index = decode ? blockIdx.y : blockIdx.x; index >= 0;) {
    const AttentionItem& item = (decode ? p.lists.decodes : p.lists.prefills)[index];
    const AttentionTask task(item, p.tiling, decode ? blockIdx.x : item.part);
    if (task.num_tokens == 0) return;
    visit(task);
    index = task.next;
  }
}

// The first block waits even with nothing to do, so that the end of this kernel implies the end of the one before.
__device__ inline void outlast_previous_kernel() {
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_kernel();
}

// A row of a task's tile.
struct QueryRow {
  int token, head;  // from the task's first

  __device__ static QueryRow of(const QueryTiling& tiling, int row) { return {row / tiling.heads, row % tiling.heads}; }

  __device__ bool in(const AttentionTask& task) const { return token < task.num_tokens && head < task.num_heads; }
};

// Caps, slopes and masks a block of scores, of which this thread holds two rows. Their tile begins at the task's token
// `skipped`. Most blocks need none of it.
template <int width>
__device__ inline void edit_scores(const AttentionParameters& p, const AttentionTask& task, int skipped,
                                   const QueryRow (&rows)[2], int first_key, Accumulator<width>& scores) {
  const Attention& op = p.op;
  const int first_query = task.position + skipped - first_key;  // as a column
  const bool ends = first_query + 1 < width, begins = op.window > 0 && first_query + p.tiling.tokens > op.window;
  if (!(ends | begins | (op.soft_cap != 0) | (op.slopes != nullptr))) [[likely]]
    return;

  const int first_column = accumulator_coord(threadIdx.x, 0).column;
  const int own[2] = {first_query + rows[0].token - first_column, first_query + rows[1].token - first_column};
  const auto each = [&](auto edit) {
#pragma unroll
    for (int i = 0; i < scores.count; ++i) edit(scores.values[i], i / 2 % 2, accumulator_coord(0, i).column);
  };
  if (op.soft_cap != 0) {
    // tanh(x) = 1 - 2 / (exp(2x) + 1). The hardware's own tanh is good to 11 bits, and caps run to 50.
    const float cap = op.soft_cap * log2_e * fast_reciprocal(p.scale), rate = 2 * log2_e * fast_reciprocal(cap);
    each([&](float& score, int, int) { score = cap - 2 * cap * fast_reciprocal(fast_exp2(score * rate) + 1); });
  }
  if (op.slopes != nullptr) {
    float slope[2], at_first[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = task.first_head + min(rows[row].head, task.num_heads - 1);
      slope[row] = op.slopes[head] * log2_e * fast_reciprocal(p.scale);
      at_first[row] = static_cast<float>(-own[row]);
    }
    each([&](float& score, int row, int column) { score += slope[row] * (at_first[row] + column); });
  }
  if (begins)
    each([&](float& score, int row, int column) { score = column <= own[row] - op.window ? -INFINITY : score; });
  if (ends) {
    const int last_prefix = task.prefix_keys - 1 - first_key - first_column;
    const int last[2] = {max(own[0], last_prefix), max(own[1], last_prefix)};
    each([&](float& score, int row, int column) { score = column > last[row] ? -INFINITY : score; });
  }
}

// Four elements of the output, as codes of its fixed scale.
template <Half T>
__device__ inline uint32_t output_codes(const AttentionParameters& p, InputCodes codes, uint32_t first_pair,
                                        uint32_t second_pair) {
  const float2 a = unpack<T>(first_pair), b = unpack<T>(second_pair);
  const float by = p.inverse_code_scale;
  return codes == InputCodes::fp8 ? pack_fp8(a.x * by, a.y * by, b.x * by, b.y * by)
                                  : pack_int8(a.x * by, a.y * by, b.x * by, b.y * by);
}

__device__ inline void store_output(const AttentionParameters& p, const AttentionTask& task, int tile_row, int column,
                                    const Four& x) {
  const Attention& op = p.op;
  const QueryRow row = QueryRow::of(p.tiling, tile_row);
  if (!row.in(task) || column >= op.heads.size) return;
  const int token = task.first_token + row.token, at = (task.first_head + row.head) * op.heads.size + column;
  const auto store = [&]<Half T>(T* out) {
    const uint2 pairs = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])};
    if (op.out.data != nullptr) *reinterpret_cast<uint2*>(out + at) = pairs;
    if (p.codes == InputCodes::none) return;
    // Making both costs fewer registers than making either.
    *reinterpret_cast<uint32_t*>(row_of<uint8_t>(op.quantized.codes, token) + at) = __byte_perm(
        output_codes<T>(p, InputCodes::fp8, pairs.x, pairs.y), output_codes<T>(p, InputCodes::int8, pairs.x, pairs.y),
        p.codes == InputCodes::fp8 ? 0x3210 : 0x7654);
  };
  if (compiled_path == Path::sm80 && op.out.dtype == DType::fp32) {
    if (op.out.data != nullptr) x.store(row_of<float>(op.out, token) + at);
    if (p.codes != InputCodes::none) x.store_codes(op.quantized.codes, token, at, p.inverse_code_scale);
    return;
  }
  op.out.dtype == DType::bf16 ? store(row_of<bf16>(op.out, token)) : store(row_of<fp16>(op.out, token));
}

// Joins the normalised outputs of ranges of keys, each weighed by its softmax's denominator.
class Blend {
 public:
  template <int count>
  __device__ void add(const float (&log2_weights)[count], const float4 (&parts)[count]) {
    const float old_top = top_;
#pragma unroll
    for (int i = 0; i < count; ++i) top_ = fmaxf(top_, log2_weights[i]);
    const float kept = fast_exp2(old_top - top_);
    total_ = {total_[0] * kept, total_[1] * kept, total_[2] * kept, total_[3] * kept};
    sum_ *= kept;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float weight = fast_exp2(log2_weights[i] - top_);
      total_ += {parts[i].x * weight, parts[i].y * weight, parts[i].z * weight, parts[i].w * weight};
      sum_ += weight;
    }
  }

  __device__ Four output() const {
    const float scale = fast_reciprocal(sum_);
    return {total_[0] * scale, total_[1] * scale, total_[2] * scale, total_[3] * scale};
  }

  __device__ float log2_weight() const { return top_ + __log2f(sum_); }

 private:
  Four total_{};
  float top_ = -INFINITY;
  float sum_ = 0;
};

// The place of a tile's row, from one of a task's splits, among the work's partial outputs and weights.
__device__ inline int partial_row(const AttentionParameters& p, const AttentionTask& task, int split, int row) {
  return ((task.first_partial + split) * p.tiling.num_parts + task.part) * p.tiling.tokens * p.tiling.heads + row;
}

// Joins the warps' results for four elements, and stores them as the output or, in a split task, as a part of it. They
// are `row` of the arrays, and `tile_row` of the tile.
template <int head_size, int warps, int rows, int stride>
__device__ inline void join_piece(const AttentionParameters& p, const AttentionTask& task,
                                  const float (&outputs)[warps][rows][stride], const float (&log2_weights)[warps][rows],
                                  int row, int tile_row, int column) {
  float weights[warps];
  float4 parts[warps];
#pragma unroll
  for (int i = 0; i < warps; ++i) {
    weights[i] = log2_weights[i][row];
    parts[i] = *reinterpret_cast<const float4*>(outputs[i][row] + column);
  }
  Blend blend;
  blend.add(weights, parts);
  if (task.num_splits == 1) {
    store_output(p, task, tile_row, column, blend.output());
  } else {
    const int at = partial_row(p, task, task.split, tile_row);
    if (column == 0) p.work.partial_weights[at] = blend.log2_weight();
    blend.output().store(p.work.partial_outputs + at * head_size + column);
  }
}

// The block's first warpgroup calls this once it has written a split's partial rows. Whichever block finishes a tile's
// last split merges them all, in the order of their keys. `merges` is in shared memory.
template <int head_size>
__device__ inline void merge_splits(const AttentionParameters& p, const AttentionTask& task, bool& merges) {
  constexpr int in_flight = 17;  // one sequence over eight KV heads has 33 splits, which this fetches in two rounds
  sync_threads(1, warpgroup_threads);
  if (threadIdx.x == 0) {
    __threadfence();
    int32_t* num_finished = p.work.num_finished + task.first_partial * p.tiling.num_parts + task.part;
    merges = atomicInc(reinterpret_cast<unsigned*>(num_finished), task.num_splits - 1) == task.num_splits - 1;  // wraps
    __threadfence();
  }
  sync_threads(1, warpgroup_threads);
  if (!merges) return;

  for (int piece = threadIdx.x; piece < task.num_tokens * p.tiling.heads * head_size / 4; piece += warpgroup_threads) {
    const int row = piece * 4 / head_size, column = piece * 4 % head_size;
    Blend blend;
#pragma unroll 1
    for (int first = 0; first < task.num_splits; first += in_flight) {
      float weights[in_flight];
      float4 parts[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const bool exists = first + i < task.num_splits;
        const int at = partial_row(p, task, first + i, row);
        weights[i] = exists ? __ldcg(p.work.partial_weights + at) : -INFINITY;
        parts[i] = exists ? __ldcg(reinterpret_cast<const float4*>(p.work.partial_outputs + at * head_size + column))
                          : float4{};
      }
      blend.add(weights, parts);
    }
    store_output(p, task, row, column, blend.output());
  }
}

}  // namespace tessera::cuda
