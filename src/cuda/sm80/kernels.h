// The sm_80 path's overloads of cuda/kernels.h. But for `linear` and `attention`, they are the same sources, compiled
// again.
#pragma once

#include "cuda/kernels.h"
#include "cuda/sm80/split_memory.h"

namespace tessera::cuda {

// What a quantization comes to where tensor cores have no FP8: the inputs stay as they are.
constexpr InputCodes sm80_input_codes(const Quantization& how) {
  return how.input == InputCodes::fp8 ? InputCodes::none : how.input;
}

// The weight as this path packs and reads it. FP8 codes have one form whatever their inputs.
constexpr Weight sm80_weight(Weight weight) {
  weight.quantization.input = sm80_input_codes(weight.quantization);
  return weight;
}

// Of a back end from make_cuda_backend(), whose device becomes the calling thread's. Null if it runs Hopper's kernels.
Sm80Queue* sm80_queue_of(Backend& backend);

void pack_rows(Sm80Queue& queue, const Weight& weight, int32_t first_row, const HostRows& rows);
void pack_codes(Sm80Queue& queue, const Weight& weight, int32_t first_row, const HostCodes& rows);
void randomize(Sm80Queue& queue, const Weight& weight, uint64_t seed, float deviation);

void prepare(Sm80Queue& queue, const Batch& batch, const AttentionWork& work);
void embed(Sm80Queue& queue, const Embed& op);
void add_norm(Sm80Queue& queue, const AddNorm& op);
void linear(Sm80Queue& queue, const Linear& op, const SplitMemory& splits, void* reordered);
void rope_angles(Sm80Queue& queue, const RopeAngles& op);
void rope_store(Sm80Queue& queue, const RopeStore& op);
void attention(Sm80Queue& queue, const Attention& op, const AttentionWork& work);
void route(Sm80Queue& queue, const Route& op);
void combine(Sm80Queue& queue, const Combine& op);
void adapt(Sm80Queue& queue, const Adapt& op, bool deterministic);
void copy_pages(Sm80Queue& queue, const CopyPages& op);
void edit_logits(Sm80Queue& queue, const EditLogits& op);
void find_candidates(Sm80Queue& queue, const FindCandidates& op);
void sample(Sm80Queue& queue, const Sample& op);
void score(Sm80Queue& queue, const Score& op);

void quantize_rows(Sm80Queue& queue, const Matrix& rows, const QuantizedRows& quantized);
void reorder_columns(Sm80Queue& queue, const Matrix& from, const int32_t* order, const Matrix& to);

}  // namespace tessera::cuda
