// What the attention kernels cannot run.
#include "base/format.h"
#include "cuda/attention_work.h"

namespace tessera::cuda {

void check_attention_supported(const Workload& workload) {
  const Heads heads = workload.heads;
  if (heads.size != 64 && heads.size != 128) {
    fail("the GPU runs head sizes 64 and 128, but this model's is {}. Pass --device cpu.", heads.size);
  }
  if (heads.num_query / heads.num_kv > query_rows) {
    fail("the GPU runs up to {} query heads for each KV head, but this model has {}. Pass --device cpu.", query_rows,
         heads.num_query / heads.num_kv);
  }
  if (workload.page_size % key_granule != 0) {
    fail("--page-size must be a multiple of {} on the GPU, but is {}.", key_granule, workload.page_size);
  }
}

}  // namespace tessera::cuda
