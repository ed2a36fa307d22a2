// The all-reduce between GPUs that can write to each other's memory, and the layout of what they write.
#pragma once

#include "base/portable.h"
#include "cuda/queue.h"
#include "ops/backend.h"
#include "ops/collectives.h"

namespace tessera::cuda {

// The queue of a back end from make_cuda_backend(), whose device becomes the calling thread's.
Queue& queue_of(Backend& backend);

inline constexpr int max_peers = 8;
// A block waits only for its peers' blocks of the same number. Where they do not all fit at once, as on an L4's 58 SMs,
// this relies on their starting in order.
inline constexpr int max_reduce_blocks = 64;

// Why the kernels have stopped waiting. It lies in host memory that they can reach.
enum class Alarm : uint32_t { none, aborted, timed_out };

// Block b of a rank talks only to block b of the others, in rounds: it writes to their mailboxes, raises its flag there
// to the round's number, and waits for theirs. Rounds alternate between two sets of slots, so a slot is written again
// only after its reader has begun the round between.
struct alignas(128) MailboxFlags {
  uint32_t from[max_peers];
  uint32_t last_round;  // of this block, which alone uses it; kept here so that a graph's launches need no argument
};

// Every rank's memory, as this one has mapped it: a MailboxFlags for each block, then the slots.
struct Mailboxes {
  std::byte* of_rank[max_peers] = {};
  int32_t rank = 0;
  int32_t num_ranks = 0;
  int32_t slot_bytes = 0;  // holds a row
  Alarm* alarm = nullptr;

  TESSERA_HOST_DEVICE constexpr int64_t slot_offset(int64_t block, uint32_t round, int from) const {
    return max_reduce_blocks * int64_t{sizeof(MailboxFlags)} +
           ((block * 2 + round % 2) * num_ranks + from) * slot_bytes;
  }
  constexpr int64_t size_bytes() const { return slot_offset(max_reduce_blocks, 0, 0); }
};

// Replaces `op.delta`, of 16-bit elements, by its sum in rank order, taken in fp32 and rounded once. Then does the rest
// of the AddNorm, if that has a residual. In one shot every rank sums whole rows. In two, each sums a part and sends
// that back, for less traffic and one more round. The bits are the same.
void peer_all_reduce(Queue& queue, const Mailboxes& mailboxes, const AddNorm& op, bool two_shot);
void peer_all_reduce(Sm80Queue& queue, const Mailboxes& mailboxes, const AddNorm& op, bool two_shot);

void localize(Queue& queue, const LocalTokens& op);
void localize(Sm80Queue& queue, const LocalTokens& op);

}  // namespace tessera::cuda
