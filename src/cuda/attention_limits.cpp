// What the attention kernels cannot run.
#include "base/format.h"
#include "cuda/attention_work.h"

namespace tessera::cuda {

void check_attention_supported(const Workload& workload) {
  const int32_t size = workload.heads.size;
  if (size < 64 || size > 256 || size % 16 != 0) {
    fail("the GPU runs head sizes that are multiples of 16 from 64 to 256, but this model's is {}. Pass --device cpu.",
         size);
  }
  if (workload.page_size % key_granule != 0) {
    fail("--page-size must be a multiple of {} on the GPU, but is {}.", key_granule, workload.page_size);
  }
}

const AttentionLists& AttentionWork::lists_of(int32_t window) const {
  for (int i = 0; i < num_lists; ++i) {
    if (lists[i].window == window) return lists[i];
  }
  fail("a layer's attention has a window of {}, which the workload does not list.", window);
}

}  // namespace tessera::cuda
