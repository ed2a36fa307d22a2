// Enqueues each operation's kernels. src/ops says what they compute.
#pragma once

#include "cuda/attention_work.h"
#include "cuda/gemm_plan.h"
#include "cuda/queue.h"
#include "ops/backend.h"

namespace tessera::cuda {

inline constexpr int max_norm_width = 16384;
inline constexpr int max_vocab_size = (1 << 20) - 1;
inline constexpr int max_experts = tile::detail::max_gemm_experts;
inline constexpr int max_chosen_experts = 32;
inline constexpr int max_sorted_rows = 1 << 23;  // a step's tokens times the experts that each takes

Chip describe_chip(int device_index, Path path = Path::sm90);

// The rows are in device memory here.
void pack_rows(Queue& queue, const Weight& weight, int32_t first_row, const HostRows& rows);
void pack_codes(Queue& queue, const Weight& weight, int32_t first_row, const HostCodes& rows);
void randomize(Queue& queue, const Weight& weight, uint64_t seed, float deviation);

void prepare(Queue& queue, const Batch& batch, const AttentionWork& work);
void embed(Queue& queue, const Embed& op);
void add_norm(Queue& queue, const AddNorm& op);
// `reordered` has room for the input, if that has an order.
void linear(Queue& queue, const Linear& op, const GemmPlan& plan, void* reordered = nullptr);
void rope_angles(Queue& queue, const RopeAngles& op);
void rope_store(Queue& queue, const RopeStore& op);
void attention(Queue& queue, const Attention& op, const AttentionWork& work);
void store_and_attend(Queue& queue, const RopeStore& store, const Attention& op, const AttentionWork& work);
void route(Queue& queue, const Route& op);
void combine(Queue& queue, const Combine& op);
void adapt(Queue& queue, const Adapt& op, bool deterministic);
void copy_pages(Queue& queue, const CopyPages& op);
void edit_logits(Queue& queue, const EditLogits& op);
void find_candidates(Queue& queue, const FindCandidates& op);
void sample(Queue& queue, const Sample& op);
void score(Queue& queue, const Score& op);

}  // namespace tessera::cuda
