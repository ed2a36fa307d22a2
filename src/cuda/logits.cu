// Edits logits before sampling, and reports their log-probabilities.
#include "cuda/logits.cuh"

namespace tessera::cuda {
namespace {

constexpr int edit_threads = 256;

__global__ void add_kernel(AddToLogits op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int index = blockIdx.x * edit_threads + threadIdx.x;
  if (index >= op.num_deltas) return;
  const LogitDelta delta = op.deltas[index];
  row_of<float>(op.logits, delta.row)[delta.token] += delta.amount;
}

// The grid is (masks, pieces of a row).
__global__ void mask_kernel(MaskLogits op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int size = op.logits.num_columns;
  const uint32_t* mask = op.masks + int64_t{blockIdx.x} * ceil_div(size, 32);
  float* logits = row_of<float>(op.logits, op.rows[blockIdx.x]);
#pragma unroll 4
  for (int id = blockIdx.y * edit_threads + threadIdx.x; id < size; id += gridDim.y * edit_threads) {
    if ((mask[id / 32] >> id % 32 & 1) == 0 && isfinite(logits[id])) logits[id] = banned_logit;
  }
}

__global__ void __launch_bounds__(logit_threads, 1) score_kernel(Score op) {
  wait_for_previous_kernel();
  const int wanted = op.num_top[blockIdx.x], token = op.tokens[blockIdx.x];
  if (wanted == unscored) return;
  const Logits logits{row_of<float>(op.logits, blockIdx.x), op.logits.num_columns};
  TokenScores& out = op.out[blockIdx.x];

  const Survey row = survey(logits);
  if (token < 0 || !row.finite) {
    if (threadIdx.x == 0) out.logprob = NAN, out.num_top = 0;
    return;
  }
  const float top = logit_of(row.best);
  float sum = 0;
  logits.for_each([&](int, float x) { sum += fast_exp2((x - top) * log2_e); });
  const float log_sum = logf(reduce_block(sum, Sum{}));
  const int num_top = min(wanted, op.num_candidates);
  if (threadIdx.x == 0) out.logprob = logits.values[token] - top - log_sum, out.num_top = num_top;

  // Each thread offers the best of its share, and only the one whose offer was taken looks again.
  Rank offer = ~Rank{0}, taken = offer;
  for (int place = 0; place < num_top; ++place) {
    if (offer == taken) {
      offer = 0;
      Logits{logits.values, op.num_candidates}.for_each([&](int id, float x) {
        if (const Rank rank = rank_of(x, id); rank < taken) offer = max(offer, rank);
      });
    }
    taken = reduce_block(offer, Max{});
    if (threadIdx.x == 0) out.top[place] = {id_of(taken), logit_of(taken) - top - log_sum};
  }
}

}  // namespace

void add_to_logits(Queue& queue, const AddToLogits& op) {
  enqueue(queue, "biasing logits", add_kernel,
          {.grid = dim3(ceil_div(op.num_deltas, edit_threads)), .threads = edit_threads}, op);
}

void mask_logits(Queue& queue, const MaskLogits& op) {
  const int num_pieces = ceil_div(op.logits.num_columns, 8 * edit_threads);
  enqueue(queue, "masking logits", mask_kernel, {.grid = dim3(op.num_masks, num_pieces), .threads = edit_threads}, op);
}

void score(Queue& queue, const Score& op) {
  enqueue(queue, "scoring tokens", score_kernel, {.grid = dim3(op.logits.num_rows), .threads = logit_threads}, op);
}

}  // namespace tessera::cuda
