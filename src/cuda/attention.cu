// Chooses the kernels for a layer's attention, and holds the bf16 instances of flash attention.
#include "cuda/attention_flash.cuh"
#include "cuda/quantize.h"

namespace tessera::cuda {

extern template void enqueue_flash_attention<fp16>(Queue&, const AttentionParameters&, bool);

void attention(Queue& queue, const Attention& op, const AttentionWork& work) {
  AttentionParameters p = attention_parameters(op, work);
  const auto flash = op.qkv.dtype == DType::bf16 ? enqueue_flash_attention<bf16> : enqueue_flash_attention<fp16>;
  if (!op.batch.single_tokens || work.deterministic) flash(queue, p, false);
  p.tiling = work.decode;
  if (!work.deterministic) size_of(op.cache.dtype) == 1 ? enqueue_codes_decode(queue, p) : flash(queue, p, true);
  if (p.codes == InputCodes::none) quantize_rows(queue, op.out, op.quantized);
}

}  // namespace tessera::cuda
