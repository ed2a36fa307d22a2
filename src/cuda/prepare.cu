// Completes a batch on the device: pending tokens, each token's position and slot, and the lists of attention work.
#include "cuda/common.cuh"

namespace tessera::cuda {
namespace {

constexpr int threads = 1024;
static_assert(threads == max_attention_blocks, "each thread looks after one block or share");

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

// The sum of the values of the threads before this one. `total` gets the sum of all.
__device__ int sum_before(int value, int& total) {
  __shared__ int of_warp[threads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
  for (int step = 1; step < 32; step *= 2) {
    const int lower = __shfl_up_sync(0xffffffff, sum, step);
    if (lane >= step) sum += lower;
  }
  __syncthreads();
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  total = __reduce_add_sync(0xffffffff, of_warp[lane]);
  return __reduce_add_sync(0xffffffff, lane < warp ? of_warp[lane] : 0) + sum - value;
}

__device__ void deal_prefills(const AttentionWork& work, const AttentionLists& lists, int num_prefills) {
  __shared__ PrefillRound round;
  const int num_parts = work.prefill.num_parts, num_tasks = num_prefills * num_parts, num_blocks = work.prefill_blocks;
  const int own = threadIdx.x;
  if (own < num_blocks) lists.prefills[own] = {};
  for (int first = 0, spare = 0; first < num_tasks; first += num_blocks) {
    const bool exists = own < num_blocks && first + own < num_tasks;
    round.lengths[own] = exists ? PrefillRound::length_of(lists.prefill_items[(first + own) / num_parts]) : 0;
    round.spare[own] = spare;
    __syncthreads();
    if (own < num_blocks) round.rank_task(own, num_blocks);
    __syncthreads();
    if (const int task = own < num_blocks ? first + round.task_of(own, num_blocks) : num_tasks; task < num_tasks) {
      AttentionItem item = lists.prefill_items[task / num_parts];
      item.part = task % num_parts;
      lists.prefills[first + own] = item;
      if (first > 0) lists.prefills[first - num_blocks + own].next = first + own;
      spare -= round.lengths[task - first];
    }
    __syncthreads();
  }
}

// The order of items in a list may vary from run to run. No sum depends on it.
__device__ void list_attention(const Batch& batch, const AttentionWork& work, const AttentionLists& lists) {
  __shared__ int num_prefills, num_decodes, num_partials, first_of_share[max_attention_blocks];
  if (threadIdx.x == 0) num_prefills = num_decodes = num_partials = 0;
  first_of_share[threadIdx.x] = -1;

  // Each thread takes consecutive slices, so that they lie on the line in their own order.
  const int count = ceil_div(batch.num_slices, threads);
  const int begin = threadIdx.x * count, end = min(begin + count, batch.num_slices);
  AttentionCutter cutter = work.cutter(lists.window);
  int length = 0, total_length = 0;
  for (int index = begin; index < end; ++index) length += cutter.length(batch.slices[index]);
  int offset = sum_before(length, total_length);
  cutter.share(total_length, work.decode_shares);

  for (int index = begin; index < end; ++index) {
    const Slice slice = batch.slices[index];
    const int num_tiles = cutter.num_tiles(slice);
    if (!cutter.is_decode(slice)) {
      AttentionItem* items = lists.prefill_items + atomicAdd(&num_prefills, num_tiles);
      for (int tile = 0; tile < num_tiles; ++tile) items[tile] = cutter.whole(slice, tile);
      continue;
    }
    for (int tile = 0; tile < num_tiles; ++tile) {
      int first_item = 0, first_partial = 0;
      cutter.split(slice, tile, offset, [&](AttentionItem item, int share) {
        if (item.split == 0) first_item = work.decode_shares + atomicAdd(&num_decodes, item.num_splits);
        if (item.split == 0 && item.num_splits > 1) first_partial = atomicAdd(&num_partials, item.num_splits);
        item.first_partial = first_partial;
        item.next = atomicExch(first_of_share + share, first_item + item.split);
        lists.decodes[first_item + item.split] = item;
      });
    }
    offset += cutter.length(slice);
  }
  __syncthreads();

  // With few enough items, the first blocks take one each: those start soonest, and on SMs of their own.
  if (const int share = threadIdx.x; share < work.decode_shares) {
    const bool few = num_decodes <= work.decode_shares;
    const int first = !few ? first_of_share[share] : share < num_decodes ? work.decode_shares + share : -1;
    AttentionItem item = first < 0 ? AttentionItem{} : lists.decodes[first];
    if (few) item.next = -1;
    lists.decodes[share] = item;
  }
  deal_prefills(work, lists, num_prefills);
  __syncthreads();
}

__global__ void __launch_bounds__(threads, 1) prepare_kernel(Batch batch, const __grid_constant__ AttentionWork work) {
  for (int index = threadIdx.x; index < batch.num_slices; index += threads) {
    Slice& slice = batch.slices[index];
    if (slice.num_tokens > 0 && batch.tokens[slice.first_token] == pending_token) {
      const RowState row = batch.rows[slice.row];
      batch.tokens[slice.first_token] = row.token;
      slice.position = row.position;
    }
  }
  __syncthreads();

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

  for (int i = threadIdx.x; i < work.max_partials() * work.decode.num_parts; i += threads) work.num_finished[i] = 0;
#pragma unroll 1
  for (int i = 0; i < work.num_lists; ++i) list_attention(batch, work, work.lists[i]);
}

}  // namespace

void prepare(Queue& queue, const Batch& batch, const AttentionWork& work) {
  // Fenced on both sides, so that later kernels may read the batch, and earlier steps' keys, before they wait.
  queue.fence();
  enqueue(queue, "preparing a step", prepare_kernel, {.grid = dim3(1), .threads = threads}, batch, work);
  queue.fence();
}

}  // namespace tessera::cuda
