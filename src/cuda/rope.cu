// Rotary angles, and the kernel that normalises and rotates heads and files keys and values in their pages.
#include "cuda/common.cuh"

namespace tessera::cuda {
namespace {

constexpr int threads = 256;

__global__ void rope_angles_kernel(RopeAngles op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int half = op.out.num_columns / 2;
  const int index = blockIdx.x * threads + threadIdx.x, token = index / half, pair = index % half;
  if (token >= op.batch.num_tokens) return;
  float* out = row_of<float>(op.out, token) + pair;
  sincosf(static_cast<float>(op.batch.positions[token]) * op.frequencies[pair], out + half, out);
}

// A thread takes eight elements from each half of one head.
template <Half T, int head_size>
__global__ void __launch_bounds__(threads) rope_store_kernel(RopeStore op) {
  constexpr int half = head_size / 2, head_threads = half / 8;
  const int num_heads = op.heads.num_query + 2 * op.heads.num_kv;
  const unsigned index = blockIdx.x * threads + threadIdx.x;
  const int column = index % head_threads * 8, head = index / head_threads % num_heads;
  const int token = index / head_threads / num_heads;
  const int kv_index = head - op.heads.num_query;  // keys, then values, as in a page
  const bool is_query = kv_index < 0, is_value = kv_index >= op.heads.num_kv;

  allow_next_kernel();
  const int slot = token < op.batch.num_tokens ? op.batch.slots[token] : -1;
  wait_for_previous_kernel();

  T* at = row_of<T>(op.qkv, token) + head * head_size + column;
  Eight a{}, b{}, cosine, sine;
  const bool rotates = slot >= 0 && !is_value && op.angles.data != nullptr;
  if (slot >= 0) a = Eight::load(at), b = Eight::load(at + half);
  if (rotates) {
    cosine = Eight::load(row_of<float>(op.angles, token) + column);
    sine = Eight::load(row_of<float>(op.angles, token) + half + column);
  }

  if (op.query_norm.gain != nullptr || op.key_norm.gain != nullptr) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += a[i] * a[i] + b[i] * b[i];
    squares = reduce_lanes(squares, head_threads, Sum{});
    const float* gain = is_query ? op.query_norm.gain : op.key_norm.gain;
    if (!is_value && gain != nullptr) {
      const float scale = rsqrtf(squares / head_size + (is_query ? op.query_norm.epsilon : op.key_norm.epsilon));
      const Eight gain_a = Eight::load(gain + column), gain_b = Eight::load(gain + half + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) a[i] *= scale * gain_a[i], b[i] *= scale * gain_b[i];
    }
  }
  if (rotates) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float first = a[i] * cosine[i] - b[i] * sine[i];
      b[i] = b[i] * cosine[i] + a[i] * sine[i];
      a[i] = first;
    }
  }

  if (slot < 0) return;
  if (!is_query) {
    const int page_size = op.batch.page_size;
    const int64_t row = kv_row(slot / page_size, kv_index, op.heads.num_kv, page_size) + slot % page_size;
    at = static_cast<T*>(op.cache.data) + row * head_size + column;
  }
  a.store(at);
  b.store(at + half);
}

}  // namespace

void rope_angles(Queue& queue, const RopeAngles& op) {
  const int count = op.batch.num_tokens * (op.out.num_columns / 2);
  enqueue(queue, "computing rotary angles", rope_angles_kernel,
          {.grid = dim3(ceil_div(count, threads)), .threads = threads}, op);
}

void rope_store(Queue& queue, const RopeStore& op) {
  const int64_t count = int64_t{op.batch.num_tokens} * (op.heads.num_query + 2 * op.heads.num_kv) * op.heads.size / 16;
  with_half(op.qkv.dtype, [&]<class T> {
    enqueue(queue, "storing keys and values",
            op.heads.size == 64 ? rope_store_kernel<T, 64> : rope_store_kernel<T, 128>,
            {.grid = dim3(ceil_div(count, threads)), .threads = threads}, op);
  });
}

}  // namespace tessera::cuda
