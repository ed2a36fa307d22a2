// The fp16 instances of flash attention, which compile beside the bf16 ones.
#include "cuda/attention_flash.cuh"

namespace tessera::cuda {

template void enqueue_flash_attention<fp16>(Queue&, const AttentionParameters&);

}  // namespace tessera::cuda
