// Rotary angles, and the kernel that normalises and rotates heads and files keys and values in their pages.
#include <bit>

#include "cuda/rope.cuh"

namespace tessera::cuda {
namespace {

constexpr int threads = 256;

__global__ void rope_angles_kernel(RopeAngles op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int half = op.out.num_columns / 2;
  const int index = blockIdx.x * threads + threadIdx.x, token = index / half, pair = index % half;
  if (token >= op.batch.num_tokens) return;
  int position = op.batch.positions[token];
  const float* frequencies = op.frequencies;
  if ((op.long_frequencies != nullptr || op.two_positions) && op.batch.token_slices[token] >= 0) {
    const Slice& slice = op.batch.slices[op.batch.token_slices[token]];
    if (op.long_frequencies != nullptr && slice.long_context != 0) frequencies = op.long_frequencies;
    if (op.two_positions && slice.prefix_keys > 0) {
      const int last_of_prefix = slice.prefix_keys - 1;
      position = pair < half / 2 ? min(position, last_of_prefix) : max(position - last_of_prefix, 0);
    }
  }
  float sine, cosine;
  sincosf(static_cast<float>(position) * frequencies[pair], &sine, &cosine);
  float* out = row_of<float>(op.out, token) + pair;
  out[0] = op.magnitude * cosine;
  out[half] = op.magnitude * sine;
}

// Rotates by any rule: each element's partner is read again from the head, and normalised in the same way.
template <class T>
__device__ void rotate_anyhow(const RopeStore& op, const T* head, const float* angles, const float* gain, float scale,
                              int first_column, Eight& x) {
  const int distance = op.pair_distance, num_pairs = op.angles.num_columns / 2;
  int offset = first_column % (2 * distance);  // in its block
#pragma unroll
  for (int i = 0; i < 8; ++i, offset = offset + 1 == 2 * distance ? 0 : offset + 1) {
    const int column = first_column + i;
    if (column >= 2 * num_pairs) continue;
    const bool is_first = offset < distance;
    const int partner = is_first ? column + distance : column - distance;
    const int pair = (column - offset) / 2 + (is_first ? offset : offset - distance);
    const float other = static_cast<float>(head[partner]) * (gain != nullptr ? scale * gain[partner] : 1);
    x[i] = x[i] * angles[pair] + (is_first ? -other : other) * angles[num_pairs + pair];
  }
}

// Rotates neighbours, as GPT-J and GLM-4 do, when the rotated part is a multiple of 8 wide.
__device__ void rotate_neighbours(const float* angles, int num_pairs, int first_column, Eight& x) {
  if (first_column >= 2 * num_pairs) return;
  const Four cosine = Four::load(angles + first_column / 2), sine = Four::load(angles + num_pairs + first_column / 2);
#pragma unroll
  for (int i = 0; i < 4; ++i) rotate(x[2 * i], x[2 * i + 1], cosine[i], sine[i]);
}

__device__ uint2 cache_codes(const Eight& x, float scale, bool is_fp8) {
  const float inverse = fast_reciprocal(scale);
  Eight y;
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] = x[i] * inverse;
  if (is_fp8) return {pack_fp8(y[0], y[1], y[2], y[3]), pack_fp8(y[4], y[5], y[6], y[7])};
  return {pack_int8(y[0], y[1], y[2], y[3]) ^ int8_code_bias, pack_int8(y[4], y[5], y[6], y[7]) ^ int8_code_bias};
}

// Each has an instance of the kernel, so that the usual ones hold few registers.
enum class Pairing : uint8_t { halves, neighbours, any };

template <class T, Pairing pairing>
__global__ void __launch_bounds__(threads) rope_store_kernel(RopeStore op, int log2_lanes) {
  const int size = op.heads.size, half = size / 2, lanes = 1 << log2_lanes;
  const unsigned num_heads = op.heads.num_query + 2 * op.heads.num_kv;
  const unsigned index = blockIdx.x * threads + threadIdx.x;
  const int column = (index & (lanes - 1)) * 8, head = (index >> log2_lanes) % num_heads;
  const int token = (index >> log2_lanes) / num_heads;
  const int kv_index = head - op.heads.num_query;  // keys, then values, as in a page
  const bool is_query = kv_index < 0, is_value = kv_index >= op.heads.num_kv;

  allow_next_kernel();
  const bool exists = token < op.batch.num_tokens && column < half;
  const int slot = exists ? op.batch.slots[op.cache.group * op.batch.num_tokens + token] : -1;
  wait_for_previous_kernel();

  T* from = row_of<T>(op.qkv, token) + head * size;
  const float* angles = row_of<float>(op.angles, token);
  const float* gain = is_query ? op.query_norm.gain : is_value ? nullptr : op.key_norm.gain;
  const int num_rotated = op.angles.data != nullptr && !is_value ? op.angles.num_columns : 0;
  const int num_changed = is_query && gain == nullptr ? num_rotated : size;
  const bool rotates = exists && num_rotated > 0;
  // Padding rows are read too, so that these loads need not wait for the slot's.
  Eight a{}, b{}, cosine, sine;
  if (exists && column < num_changed) a = Eight::load(from + column);
  if (exists && half + column < num_changed) b = Eight::load(from + half + column);
  if (rotates && pairing == Pairing::halves) {
    cosine = Eight::load(angles + column), sine = Eight::load(angles + half + column);
  }

  float scale = 1;
  if (op.query_norm.gain != nullptr || op.key_norm.gain != nullptr) {
    scale = normalize_head(a, b, column, size, lanes, exists ? gain : nullptr,
                           is_query ? op.query_norm.epsilon : op.key_norm.epsilon);
  }
  if (rotates && pairing == Pairing::halves) {
#pragma unroll
    for (int i = 0; i < 8; ++i) rotate(a[i], b[i], cosine[i], sine[i]);
  } else if (rotates && pairing == Pairing::neighbours) {
    rotate_neighbours(angles, num_rotated / 2, column, a);
    rotate_neighbours(angles, num_rotated / 2, half + column, b);
  } else if (rotates) {
    rotate_anyhow(op, from, angles, gain, scale, column, a);
    rotate_anyhow(op, from, angles, gain, scale, half + column, b);
  }
  if (pairing == Pairing::any) __syncwarp();  // queries are overwritten once their partners have been read

  const int page_size = op.batch.page_size, page = slot / page_size, offset = slot % page_size;
  if (size_of(op.cache.dtype) == 1) {
    const bool is_fp8 = op.cache.dtype == DType::fp8;
    float largest = 0;
    if (!is_fp8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fmaxf(fabsf(a[i]), fabsf(b[i])));
      largest = reduce_lanes(largest, lanes, Max{});
    }
    const float code_scale = !is_fp8    ? symmetric_scale(largest, false)
                             : is_value ? op.cache.value_scale
                                        : op.cache.key_scale;
    if (slot >= 0 && !is_query) {
      const auto layout = StripLayout::of(op.heads, page_size, op.cache.dtype);
      std::byte* strip = static_cast<std::byte*>(op.cache.data) +
                         layout.strip(page, is_value ? kv_index - op.heads.num_kv : kv_index, offset, is_value);
      *reinterpret_cast<uint2*>(strip + layout.code(offset, column)) = cache_codes(a, code_scale, is_fp8);
      *reinterpret_cast<uint2*>(strip + layout.code(offset, half + column)) = cache_codes(b, code_scale, is_fp8);
      // A head of zeros is not given its scale of 1, which decode would take for the size of the values around it.
      if (!is_fp8 && column == 0) *reinterpret_cast<float*>(strip + layout.scale(offset)) = fminf(code_scale, largest);
      return;
    }
  }
  if (slot < 0) return;
  T* to = is_query
              ? from
              : static_cast<T*>(op.cache.data) + (kv_row(page, kv_index, op.heads.num_kv, page_size) + offset) * size;
  if (column < num_changed) a.store(to + column);
  if (half + column < num_changed) b.store(to + half + column);
}

}  // namespace

void rope_angles(Queue& queue, const RopeAngles& op) {
  const int count = op.batch.num_tokens * (op.out.num_columns / 2);
  enqueue(queue, "computing rotary angles", rope_angles_kernel,
          {.grid = dim3(ceil_div(count, threads)), .threads = threads}, op);
}

void rope_store(Queue& queue, const RopeStore& given) {
  RopeStore op = given;
  if (op.pair_distance == 0) op.pair_distance = op.angles.num_columns / 2;
  const bool by_neighbours = op.pair_distance == 1 && op.angles.num_columns % 8 == 0;
  const int log2_lanes = std::countr_zero(static_cast<unsigned>(padded_head_size(op.heads.size) / 16));
  const int64_t count = int64_t{op.batch.num_tokens} * (op.heads.num_query + 2 * op.heads.num_kv) << log2_lanes;
  with_activations(op.qkv.dtype, [&]<class T> {
    const auto kernel = rotates_by_halves(op) ? rope_store_kernel<T, Pairing::halves>
                        : by_neighbours       ? rope_store_kernel<T, Pairing::neighbours>
                                              : rope_store_kernel<T, Pairing::any>;
    enqueue(queue, "storing keys and values", kernel, {.grid = dim3(ceil_div(count, threads)), .threads = threads}, op,
            log2_lanes);
  });
}

}  // namespace tessera::cuda
