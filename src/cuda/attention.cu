// Chooses the kernels for a layer's attention, and holds the bf16 instances of flash attention.
#include "cuda/attention_flash.cuh"
#include "cuda/quantize.h"
#include "cuda/rope.cuh"

namespace tessera::cuda {

extern template void enqueue_flash_attention<fp16>(Queue&, const AttentionParameters&);

namespace {

void attend(Queue& queue, const Attention& op, const AttentionWork& work, const RopeStore* store) {
  AttentionParameters p = attention_parameters(op, work);
  const auto flash = op.qkv.dtype == DType::bf16 ? enqueue_flash_attention<bf16> : enqueue_flash_attention<fp16>;
  if (!op.batch.single_tokens || work.deterministic) flash(queue, p);
  if (!work.deterministic) {
    p.tiling = work.decode;
    size_of(op.cache.dtype) == 1 ? enqueue_codes_decode(queue, p) : enqueue_halves_decode(queue, p, store);
  }
  if (p.codes == InputCodes::none) quantize_rows(queue, op.out, op.quantized);
}

}  // namespace

void attention(Queue& queue, const Attention& op, const AttentionWork& work) { attend(queue, op, work, nullptr); }

void store_and_attend(Queue& queue, const RopeStore& store, const Attention& op, const AttentionWork& work) {
  // The new key and value are staged in two spare rows of the queries' tile.
  const bool fuses = op.batch.single_tokens && !work.deterministic && size_of(op.cache.dtype) == 2 &&
                     rotates_by_halves(store) && work.decode.heads + 2 <= warp_query_rows;
  if (!fuses) rope_store(queue, store);
  attend(queue, op, work, fuses ? &store : nullptr);
}

}  // namespace tessera::cuda
