// Completes a batch on the device: pending tokens, each token's position and slot, and the lists of attention work.
#include "cuda/common.cuh"

namespace tessera::cuda {
namespace {

constexpr int threads = 1024;

// The last slice that begins at or before the token. Padding slices are empty and come last.
__device__ int slice_of(const Batch& batch, int token) {
  int low = 0;
  for (int high = batch.num_slices; high - low > 1;) {
    const int middle = (low + high) / 2;
    const bool begun = batch.slices[middle].num_tokens > 0 && batch.slices[middle].first_token <= token;
    (begun ? low : high) = middle;
  }
  return low;
}

__global__ void __launch_bounds__(threads, 1) prepare_kernel(Batch batch, AttentionWork work) {
  __shared__ int num_prefills, num_decodes, num_partials;
  if (threadIdx.x == 0) num_prefills = num_decodes = num_partials = 0;

  AttentionCutter cutter{work.tile_tokens};
  int decode_work = 0;
  for (int index = threadIdx.x; index < batch.num_slices; index += threads) {
    Slice slice = batch.slices[index];
    if (slice.num_tokens > 0 && batch.tokens[slice.first_token] == pending_token) {
      const RowState row = batch.rows[slice.row];
      batch.tokens[slice.first_token] = row.token;
      batch.slices[index].position = slice.position = row.position;
    }
    decode_work += cutter.decode_work(slice);
  }
  cutter.share(reduce_block(decode_work, Sum{}), work.decode_shares);

  for (int token = threadIdx.x; token < batch.num_tokens; token += threads) {
    const int index = slice_of(batch, token);
    const Slice slice = batch.slices[index];
    const bool pads = token >= slice.first_token + slice.num_tokens;
    const int position = pads ? 0 : slice.position + token - slice.first_token;
    if (pads) batch.tokens[token] = 0;
    batch.positions[token] = position;
    if (batch.token_slices != nullptr) batch.token_slices[token] = pads ? -1 : index;
    for (int group = 0; group < batch.num_page_groups; ++group) {
      const int entry = batch.page_index(slice.first_page, position / batch.page_size, group);
      batch.slots[group * batch.num_tokens + token] =
          pads ? -1 : batch.pages[entry] * batch.page_size + position % batch.page_size;
    }
  }

  for (int sample = threadIdx.x; sample < batch.num_samples; sample += threads) {
    const int index = batch.samples[sample].slice, back = batch.samples[sample].back;
    batch.sampled_from[sample] =
        index < 0 ? 0 : batch.slices[index].first_token + batch.slices[index].num_tokens - 1 - back;
  }

  // The order of slices in a list may vary from run to run. No sum depends on it.
  for (int index = threadIdx.x; index < batch.num_slices; index += threads) {
    const Slice slice = batch.slices[index];
    const bool decodes = cutter.is_decode(slice);
    const int count = cutter.num_items(slice);
    AttentionItem* items = decodes ? work.decodes.items + atomicAdd(&num_decodes, count)
                                   : work.prefills.items + atomicAdd(&num_prefills, count);
    const int first_partial = cutter.num_splits(slice) > 1 ? atomicAdd(&num_partials, count) : 0;
    for (int i = 0; i < count; ++i) items[i] = cutter.item(slice, i, first_partial);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < num_partials * work.num_kv_heads; i += threads) work.num_finished[i] = 0;
  if (threadIdx.x == 0) *work.prefills.size = num_prefills, *work.decodes.size = num_decodes;
}

}  // namespace

void prepare(Queue& queue, const Batch& batch, const AttentionWork& work) {
  // Fenced on both sides, so that later kernels may read the batch, and earlier steps' keys, before they wait.
  queue.fence();
  enqueue(queue, "preparing a step", prepare_kernel, {.grid = dim3(1), .threads = threads}, batch, work);
  queue.fence();
}

}  // namespace tessera::cuda
