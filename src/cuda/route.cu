// Sends tokens to their experts, and adds up what comes back. A small step is routed in one launch, in which every
// block works out the whole routing for itself and copies one token. A large one takes three: choose, number, copy.
#include <algorithm>

#include "cuda/logits.cuh"
#include "cuda/quantize.h"

namespace tessera::cuda {
namespace {

constexpr unsigned all_lanes = 0xffffffff;
constexpr int max_small_tokens = 32;  // a warp and a bit for each
constexpr int copy_threads = 256;
constexpr int row_bits = 23;  // between the launches of a large step, `rows` holds the expert above these

// Lane i holds a token's i-th choice.
struct Choice {
  int expert = -1;  // for padding, and in the lanes past the last choice
  float share = 0;
};

// By one warp.
__device__ Choice choose(const Route& op, int token) {
  constexpr int per_lane = max_experts / 32;
  const int lane = threadIdx.x % 32;
  const float* logits = row_of<float>(op.logits, token);
  uint32_t keys[per_lane];  // 0 once taken, and past the last expert
#pragma unroll
  for (int i = 0; i < per_lane; ++i) {
    keys[i] = i * 32 + lane < op.routing.num_experts ? max(ordered_bits(logits[i * 32 + lane]), 1u) : 0;
  }
  if (op.batch.token_slices[token] < 0) return {};

  Choice choice;
  float logit = 0;
  for (int place = 0; place < op.routing.num_chosen; ++place) {
    uint32_t own_key = 0;
    int own_expert = 0;
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      if (keys[i] > own_key) own_key = keys[i], own_expert = i * 32 + lane;
    }
    const uint32_t key = __reduce_max_sync(all_lanes, own_key);
    const int expert = __reduce_min_sync(all_lanes, own_key == key ? own_expert : max_experts);
    if (lane == place) choice.expert = expert, logit = from_ordered_bits(key);
#pragma unroll
    for (int i = 0; i < per_lane; ++i) keys[i] = i * 32 + lane == expert ? 0 : keys[i];
  }

  const float top = __shfl_sync(all_lanes, logit, 0);
  const float weight = choice.expert >= 0 ? expf(logit - top) : 0;
  float sum = weight;
#pragma unroll
  for (int i = 0; i < per_lane; ++i) {
    if (!op.renormalize && keys[i] != 0) sum += expf(from_ordered_bits(keys[i]) - top);
  }
  choice.share = weight / reduce_lanes(sum, 32, Sum{});
  return choice;
}

// Rows move as 16-byte pieces, whichever type they hold.
__device__ int num_pieces(const Matrix& matrix) { return matrix.num_columns / (matrix.dtype == DType::fp32 ? 4 : 8); }

__device__ uint4* pieces_of(const Matrix& matrix, int64_t row) {
  return reinterpret_cast<uint4*>(row_of<uint16_t>(matrix, matrix.dtype == DType::fp32 ? 2 * row : row));
}

__device__ uint4 load_piece(const Route& op, int piece) {
  return piece < num_pieces(op.in) ? pieces_of(op.in, blockIdx.x)[piece] : uint4{};
}

// Copies the block's token to its rows. The caller loads this thread's first piece, early.
__device__ void copy_token(const Route& op, const int* rows, uint4 held) {
  if (rows[0] < 0) return;
  for (int piece = threadIdx.x; piece < num_pieces(op.in); piece += blockDim.x) {
    const uint4 next = load_piece(op, piece + blockDim.x);
    for (int place = 0; place < op.routing.num_chosen; ++place) pieces_of(op.out, rows[place])[piece] = held;
    held = next;
  }
}

__global__ void __launch_bounds__(32 * max_small_tokens) route_small_kernel(Route op) {
  __shared__ uint32_t tokens_of[max_experts];  // a bit for each
  __shared__ int rows[max_chosen_experts];
  const Routing& routing = op.routing;
  const int lane = threadIdx.x % 32, token = warp_index();
  allow_next_kernel();
  if (threadIdx.x < max_experts) tokens_of[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const uint4 held = load_piece(op, threadIdx.x);
  const Choice choice = token < gridDim.x ? choose(op, token) : Choice{};
  if (choice.expert >= 0) atomicOr(&tokens_of[choice.expert], 1u << token);
  __syncthreads();

  if (token == blockIdx.x) {
    __shared__ int offsets[max_experts];
    constexpr int per_lane = max_experts / 32;
    int counts[per_lane], own = 0;
#pragma unroll
    for (int i = 0; i < per_lane; ++i) own += counts[i] = __popc(tokens_of[lane * per_lane + i]);
    int offset = sum_through_lane(own) - own;
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      const int expert = lane * per_lane + i;
      offsets[expert] = offset;
      offset += counts[i];
      if (token == 0 && expert < routing.num_experts) routing.offsets[expert + 1] = offset;
    }
    if (threadIdx.x == 0) routing.offsets[0] = 0;
    __syncwarp();
    if (lane < routing.num_chosen) {
      const int expert = choice.expert;
      rows[lane] = expert < 0 ? -1 : offsets[expert] + __popc(tokens_of[expert] & ((1u << token) - 1));
      routing.rows[token * routing.num_chosen + lane] = rows[lane];
      routing.shares[token * routing.num_chosen + lane] = choice.share;
    }
  }
  __syncthreads();
  copy_token(op, rows, held);
}

__global__ void __launch_bounds__(copy_threads) choose_kernel(Route op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int lane = threadIdx.x % 32, token = blockIdx.x * (copy_threads / 32) + warp_index();
  if (token >= op.in.num_rows) return;
  const Choice choice = choose(op, token);
  if (lane >= op.routing.num_chosen) return;
  op.routing.rows[token * op.routing.num_chosen + lane] = choice.expert < 0 ? -1 : choice.expert << row_bits;
  op.routing.shares[token * op.routing.num_chosen + lane] = choice.share;
}

// A block numbers one expert's entries, and a warp takes a run of all entries. Other blocks add their rows meanwhile,
// which changes no entry's expert.
__global__ void __launch_bounds__(1024) number_kernel(Routing routing, int num_entries) {
  __shared__ int own_of_warp[32];
  allow_next_kernel();
  wait_for_previous_kernel();
  const int expert = blockIdx.x, lane = threadIdx.x % 32, warp = warp_index();
  const int run_size = round_up(ceil_div(num_entries, 32), 32);
  const auto for_each_entry = [&](auto visit) {
    constexpr int unroll = 4;
    const int end = min((warp + 1) * run_size, num_entries);
    for (int first = warp * run_size; first < end; first += 32 * unroll) {
      int experts[unroll];
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        const int index = first + 32 * i + lane;
        experts[i] = index < end ? __ldcg(routing.rows + index) >> row_bits : -1;
      }
#pragma unroll
      for (int i = 0; i < unroll; ++i) visit(first + 32 * i + lane, experts[i]);
    }
  };

  int lower = 0, own = 0;
  for_each_entry([&](int, int other) { lower += other >= 0 && other < expert, own += other == expert; });
  own_of_warp[warp] = __reduce_add_sync(all_lanes, own);
  const int offset = reduce_block(lower, Sum{});
  int row = offset + __reduce_add_sync(all_lanes, lane < warp ? own_of_warp[lane] : 0);
  for_each_entry([&](int index, int other) {
    const unsigned takers = __ballot_sync(all_lanes, other == expert);
    if (other == expert) routing.rows[index] = expert << row_bits | (row + __popc(takers & ((1u << lane) - 1)));
    row += __popc(takers);
  });
  if (threadIdx.x == blockDim.x - 1) {
    routing.offsets[expert + 1] = row;
    if (expert == 0) routing.offsets[0] = 0;
  }
}

__global__ void __launch_bounds__(copy_threads) copy_kernel(Route op) {
  __shared__ int rows[max_chosen_experts];
  allow_next_kernel();
  wait_for_previous_kernel();
  const uint4 held = load_piece(op, threadIdx.x);
  if (threadIdx.x < op.routing.num_chosen) {
    int32_t& entry = op.routing.rows[blockIdx.x * op.routing.num_chosen + threadIdx.x];
    rows[threadIdx.x] = entry = entry < 0 ? -1 : entry & ((1 << row_bits) - 1);
  }
  __syncthreads();
  copy_token(op, rows, held);
}

// The grid is (tokens, pieces of a row).
template <class T>
__global__ void __launch_bounds__(copy_threads) combine_kernel(Combine op) {
  constexpr int unroll = 8;
  struct Held {
    uint4 pieces[8 * sizeof(T) / 16];
  };
  allow_next_kernel();
  wait_for_previous_kernel();
  const int column = (blockIdx.y * copy_threads + threadIdx.x) * 8, num_chosen = op.routing.num_chosen;
  if (column >= op.out.num_columns) return;
  const int32_t* rows = op.routing.rows + blockIdx.x * num_chosen;
  const float* shares = op.routing.shares + blockIdx.x * num_chosen;
  Eight sum{};
  for (int first = 0; first < num_chosen; first += unroll) {
    Held held[unroll];
    float share[unroll];
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      const int row = first + i < num_chosen ? rows[first + i] : -1;
      held[i] = row < 0 ? Held{} : *reinterpret_cast<const Held*>(row_of<T>(op.in, row) + column);
      share[i] = row < 0 ? 0 : shares[first + i];
    }
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      const Eight x = Eight::load(reinterpret_cast<const T*>(held[i].pieces));
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[j] += share[i] * x[j];
    }
  }
  sum.store(row_of<T>(op.out, blockIdx.x) + column);
}

}  // namespace

void route(Queue& queue, const Route& op) {
  static_assert(max_sorted_rows <= 1 << row_bits && max_experts <= 1 << (31 - row_bits));
  const char* doing = "routing tokens";
  const int num_tokens = op.in.num_rows;
  if (num_tokens <= max_small_tokens) {
    enqueue(queue, doing, route_small_kernel,
            {.grid = dim3(num_tokens), .threads = std::max(32 * num_tokens, max_experts)}, op);
  } else {
    enqueue(queue, doing, choose_kernel,
            {.grid = dim3(ceil_div(num_tokens, copy_threads / 32)), .threads = copy_threads}, op);
    enqueue(queue, doing, number_kernel, {.grid = dim3(op.routing.num_experts), .threads = 1024}, op.routing,
            num_tokens * op.routing.num_chosen);
    enqueue(queue, doing, copy_kernel, {.grid = dim3(num_tokens), .threads = copy_threads}, op);
  }
  quantize_rows(queue, op.out, op.quantized);
}

void combine(Queue& queue, const Combine& op) {
  const Launch how{.grid = dim3(op.out.num_rows, ceil_div(op.out.num_columns, 8 * copy_threads)),
                   .threads = copy_threads};
  with_activations(op.out.dtype, [&]<class T> { enqueue(queue, "combining experts", combine_kernel<T>, how, op); });
}

}  // namespace tessera::cuda
