// A kernel of a few rows is resident long before its input is ready, and then spends much of its time fetching code and
// parameters that it will use once. So it first goes through its work on whatever memory holds, and stores nothing.
#pragma once

#include "cuda/common.cuh"

namespace tessera::cuda {

// With more, some blocks find no room until the kernel before ends, and would rehearse late.
inline bool is_rehearsed(int num_rows) { return compiled_path == Path::sm90 && num_rows <= 64; }

// Calls `work(real)`, for real once the kernel before has ended. It must read that kernel's results with
// `load_past_l1`, or the rehearsal would leave stale ones there.
template <bool rehearses, class Work>
__device__ __forceinline__ void after_previous_kernel(Work work) {
#pragma unroll 1
  for (int pass = rehearses ? 0 : 1; pass < 2; ++pass) {
    if (pass == 1) wait_for_previous_kernel();
    work(!rehearses || unforeseen(pass) == 1);
  }
}

}  // namespace tessera::cuda
