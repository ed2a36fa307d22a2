// Sums a row over the ranks and normalises it in the same block. Data is pushed, since a write to a peer does not wait
// for the link and a read would.
#include <algorithm>

#include "cuda/all_reduce.h"
#include "cuda/norm.cuh"

namespace tessera::cuda {
namespace {

// About 20 s. A peer is late only by as long as its host takes to record a graph.
constexpr int64_t patience_clocks = int64_t{1} << 35;
constexpr int polls_between_alarms = 1 << 12;

// One block's side of the protocol. Elements move in pieces of eight.
template <Half T>
class Rounds {
 public:
  __device__ explicit Rounds(const Mailboxes& boxes) : boxes_(boxes), round_(flags(boxes.rank).last_round) {}

  __device__ void finish() const {
    if (threadIdx.x == 0) flags(boxes_.rank).last_round = round_;
  }

  __device__ void reduce(uint4* row, int num_pieces, bool two_shot) {
    const int num_ranks = boxes_.num_ranks, per_rank = ceil_div(num_pieces, num_ranks);
    ++round_;
    for (int piece = threadIdx.x; piece < num_pieces; piece += blockDim.x) {
      if (two_shot) {
        slot(piece / per_rank, boxes_.rank)[piece] = row[piece];
      } else {
        send_to_all(round_, boxes_.rank, piece, row[piece]);
      }
    }
    meet();
    if (two_shot) {
      const int end = min(num_pieces, (boxes_.rank + 1) * per_rank);
      for (int piece = boxes_.rank * per_rank + threadIdx.x; piece < end; piece += blockDim.x) {
        send_to_all(round_ + 1, 0, piece, sum(piece));
      }
      ++round_;
      meet();
    }
    for (int piece = threadIdx.x; piece < num_pieces; piece += blockDim.x) {
      row[piece] = two_shot ? __ldcg(slot(boxes_.rank, 0) + piece) : sum(piece);
    }
    __syncthreads();
  }

 private:
  __device__ volatile MailboxFlags& flags(int rank) const {
    return reinterpret_cast<MailboxFlags*>(boxes_.of_rank[rank])[blockIdx.x];
  }

  __device__ uint4* slot(int rank, int from, uint32_t round) const {
    return reinterpret_cast<uint4*>(boxes_.of_rank[rank] + boxes_.slot_offset(blockIdx.x, round, from));
  }
  __device__ uint4* slot(int rank, int from) const { return slot(rank, from, round_); }

  // Each rank begins with itself, so that they do not all write to the same one first.
  __device__ void send_to_all(uint32_t round, int from, int piece, uint4 bits) const {
    for (int step = 0, rank = boxes_.rank; step < boxes_.num_ranks; ++step) {
      slot(rank, from, round)[piece] = bits;
      if (++rank == boxes_.num_ranks) rank = 0;
    }
  }

  // Read past L1, which peers' writes do not reach.
  __device__ uint4 sum(int piece) const {
    Eight total{};
#pragma unroll 4
    for (int from = 0; from < boxes_.num_ranks; ++from) {
      const uint4 bits = __ldcg(slot(boxes_.rank, from) + piece);
      total += Eight::load(reinterpret_cast<const T*>(&bits));
    }
    return {pack<T>(total[0], total[1]), pack<T>(total[2], total[3]), pack<T>(total[4], total[5]),
            pack<T>(total[6], total[7])};
  }

  // Thread r deals with rank r. Its fence covers the writes of the whole block, which the barrier has ordered before
  // it.
  __device__ void meet() const {
    __syncthreads();
    if (threadIdx.x < boxes_.num_ranks) {
      __threadfence_system();
      flags(threadIdx.x).from[boxes_.rank] = round_;
      volatile Alarm& alarm = *boxes_.alarm;
      const int64_t start = clock64();
      // A peer may be one round ahead, and the numbers wrap.
      for (int polls = 1; static_cast<int32_t>(flags(boxes_.rank).from[threadIdx.x] - round_) < 0; ++polls) {
        if (polls % polls_between_alarms != 0) continue;
        if (clock64() - start > patience_clocks) alarm = Alarm::timed_out;
        if (alarm != Alarm::none) break;
      }
      __threadfence_system();
    }
    __syncthreads();
  }

  const Mailboxes& boxes_;
  uint32_t round_;
};

template <Half T, int pieces>
__global__ void __launch_bounds__(max_norm_threads, 1)
    all_reduce_kernel(const __grid_constant__ Mailboxes boxes, const __grid_constant__ AddNorm op, bool two_shot) {
  allow_next_kernel();
  wait_for_previous_kernel();
  Rounds<T> rounds(boxes);
  for (int row = blockIdx.x; row < op.delta.num_rows; row += gridDim.x) {
    rounds.reduce(reinterpret_cast<uint4*>(row_of<T>(op.delta, row)), op.delta.num_columns / 8, two_shot);
  }
  rounds.finish();
  if (op.residual.data == nullptr) return;
  for (int row = blockIdx.x; row < op.delta.num_rows; row += gridDim.x) add_norm_row<T, pieces>(op, row);
}

__global__ void localize_kernel(LocalTokens op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token < op.num_tokens) op.out[token] = op.row_of(op.tokens[token]);
}

}  // namespace

void peer_all_reduce(Queue& queue, const Mailboxes& mailboxes, const AddNorm& op, bool two_shot) {
  const NormBlock block = norm_block(op.delta.num_columns);
  const int pieces = block.pieces;
  const Launch how{.grid = dim3(std::min(op.delta.num_rows, max_reduce_blocks)), .threads = block.threads};
  with_half(op.delta.dtype, [&]<class T> {
    const auto kernel = pieces == 2   ? all_reduce_kernel<T, 2>
                        : pieces == 4 ? all_reduce_kernel<T, 4>
                                      : all_reduce_kernel<T, 8>;
    enqueue(queue, "summing over the ranks", kernel, how, mailboxes, op, two_shot);
  });
}

void localize(Queue& queue, const LocalTokens& op) {
  constexpr int threads = 256;
  enqueue(queue, "embedding tokens", localize_kernel,
          {.grid = dim3(ceil_div(op.num_tokens, threads)), .threads = threads}, op);
}

}  // namespace tessera::cuda
