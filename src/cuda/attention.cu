// Chooses the kernels for a layer's attention, and holds the bf16 instances of flash attention.
#include "cuda/attention_flash.cuh"
#include "cuda/quantize.h"

namespace tessera::cuda {

extern template void enqueue_flash_attention<fp16>(Queue&, const AttentionParameters&, bool);

void attention(Queue& queue, const Attention& op, const AttentionWork& work) {
  const bool is_fp8 = op.cache.dtype == DType::fp8;
  AttentionParameters p{.op = op,
                        .work = work,
                        .lists = work.lists_of(op.window),
                        .tiling = work.prefill,
                        .strips = StripLayout::of(op.heads, op.batch.page_size, op.cache.dtype),
                        .scale = op.scale * log2_e * (is_fp8 ? op.cache.key_scale : 1),
                        .value_scale = is_fp8 ? op.cache.value_scale : 1};
  // No block sees a whole row of the output, so only codes of a fixed scale can be made on the way out.
  const bool makes_codes = op.quantized.codes.data != nullptr && op.quantized.fixed_scale != 0;
  if (makes_codes) {
    p.codes = op.quantized.codes.dtype == DType::fp8 ? InputCodes::fp8 : InputCodes::int8;
    p.inverse_code_scale = 1 / op.quantized.fixed_scale;
    if (!op.quantized.keep_plain) p.op.out.data = nullptr;
  }

  const auto flash = op.qkv.dtype == DType::bf16 ? enqueue_flash_attention<bf16> : enqueue_flash_attention<fp16>;
  if (!op.batch.single_tokens || work.deterministic) flash(queue, p, false);
  p.tiling = work.decode;
  if (!work.deterministic) size_of(op.cache.dtype) == 1 ? enqueue_codes_decode(queue, p) : flash(queue, p, true);
  if (!makes_codes) quantize_rows(queue, op.out, op.quantized);
}

}  // namespace tessera::cuda
