// Edits logits before sampling, ranks them for beams, and reports their log-probabilities. A block takes one row.
#include "cuda/logits.cuh"

namespace tessera::cuda {
namespace {

struct LogSoftmax {
  float top;
  float log_sum;

  __device__ LogSoftmax(const Logits& logits, const Survey& row) : top(logit_of(row.best)) {
    float sum = 0;
    logits.for_each([&](int, float x) { sum += fast_exp2((x - top) * log2_e); });
    log_sum = logf(reduce_block(sum, Sum{}));
  }

  __device__ float operator()(float x) const { return x - top - log_sum; }
};

// Calls visit(place, rank) in thread 0 for the `count` largest logits. Each thread offers the best of its share, and
// the whole block searches the share whose offer was taken for its next.
template <class Visit>
__device__ void for_largest(const Logits& logits, int count, Visit visit) {
  static_assert(max_vocab_size < logit_threads * logit_threads);
  if (count == 0) return;
  Rank offer = 0;
  logits.for_each([&](int id, float x) { offer = max(offer, rank_of(x, id)); });
  for (int place = 0; place < count; ++place) {
    const Rank taken = reduce_block(offer, Max{});
    if (threadIdx.x == 0) visit(place, taken);
    const int owner = id_of(taken) / 4 % logit_threads;
    const int id = (threadIdx.x / 4 * logit_threads + owner) * 4 + threadIdx.x % 4;
    const Rank rank = id < logits.size ? rank_of(logits.values[id], id) : 0;
    const Rank next = reduce_block(rank < taken ? rank : 0, Max{});
    if (threadIdx.x == owner) offer = next;
  }
}

// Replaces each logit by change(id, logit).
template <class Change>
__device__ void rewrite(float* logits, int size, Change change) {
#pragma unroll 4
  for (int id = threadIdx.x * 4; id + 4 <= size; id += logit_threads * 4) {
    Four x = Four::load(logits + id);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = change(id + i, x[i]);
    x.store(logits + id);
  }
  if (const int id = size / 4 * 4 + threadIdx.x; id < size) logits[id] = change(id, logits[id]);
  __syncthreads();
}

__global__ void __launch_bounds__(logit_threads, 1) edit_kernel(EditLogits op) {
  wait_for_previous_kernel();
  const RowEdit edit = op.edits[blockIdx.x];
  const int size = op.logits.num_columns;
  float* logits = row_of<float>(op.logits, edit.row);
  const int32_t* words = op.words + edit.first_word;
  // Changes the logit that each entry of the next list names.
  const auto apply_list = [&](int count, int entry_words, auto change) {
    for (int i = threadIdx.x; i < count; i += logit_threads) {
      const int32_t* entry = words + i * entry_words;
      logits[entry[0]] = change(logits[entry[0]], entry);
    }
    words += count * entry_words;
    __syncthreads();
  };
  const auto add = [](float x, const int32_t* pair) { return edited(x, x + __int_as_float(pair[1])); };

  if (edit.log_softmax != 0) {
    if (const Survey row = survey({logits, size}); row.finite) {
      const LogSoftmax log_softmax({logits, size}, row);
      rewrite(logits, size, [&](int, float x) { return edited(x, log_softmax(x)); });
    }
  }
  apply_list(edit.num_biases, 2, add);
  apply_list(edit.num_repeats, 1, [&](float x, const int32_t*) { return penalized(x, edit.repetition_penalty); });
  apply_list(edit.num_penalties, 2, add);
  apply_list(edit.num_bans, 1, [](float x, const int32_t*) { return edited(x, banned_logit); });
  if (edit.num_mask_words > 0) {
    rewrite(logits, size,
            [&](int id, float x) { return __ldg(words + id / 32) >> id % 32 & 1 ? x : edited(x, banned_logit); });
  }
  if (edit.top_p >= 0 && threadIdx.x == 0) op.samples[edit.row].top_p = edit.top_p;
}

__global__ void __launch_bounds__(logit_threads, 1) candidates_kernel(FindCandidates op) {
  wait_for_previous_kernel();
  const int first = op.out.offsets[blockIdx.x], count = op.out.offsets[blockIdx.x + 1] - first;
  if (count == 0) return;
  Candidate* list = op.out.candidates + first;
  const Logits logits{row_of<float>(op.logits, blockIdx.x), op.logits.num_columns};
  if (!survey(logits).finite) {
    if (threadIdx.x < count) list[threadIdx.x].token = non_finite_token;
    return;
  }
  for_largest(logits, count, [&](int place, Rank rank) {
    list[place].token = id_of(rank);
    list[place].score = logit_of(rank);
  });
}

__global__ void __launch_bounds__(logit_threads, 1) score_kernel(Score op) {
  wait_for_previous_kernel();
  const int wanted = op.num_top[blockIdx.x], token = op.tokens[blockIdx.x];
  if (wanted == unscored) return;
  const Logits logits{row_of<float>(op.logits, blockIdx.x), op.logits.num_columns};
  TokenScores& out = op.out[blockIdx.x];

  const Survey row = survey(logits);
  if (token < 0 || !row.finite) {
    if (threadIdx.x == 0) out.logprob = NAN, out.num_top = 0;
    return;
  }
  const LogSoftmax log_softmax(logits, row);
  const int num_top = min(wanted, op.num_candidates);
  if (threadIdx.x == 0) out.logprob = log_softmax(logits.values[token]), out.num_top = num_top;
  for_largest({logits.values, op.num_candidates}, num_top,
              [&](int place, Rank rank) { out.top[place] = {id_of(rank), log_softmax(logit_of(rank))}; });

  if (op.beams.offsets == nullptr) return;
  if (const int index = op.beams.offsets[blockIdx.x] + threadIdx.x; index < op.beams.offsets[blockIdx.x + 1]) {
    Candidate& candidate = op.beams.candidates[index];
    candidate.logprob = log_softmax(logits.values[candidate.token]);
  }
}

}  // namespace

void edit_logits(Queue& queue, const EditLogits& op) {
  enqueue(queue, "editing logits", edit_kernel, {.grid = dim3(op.num_edits), .threads = logit_threads}, op);
}

void find_candidates(Queue& queue, const FindCandidates& op) {
  static_assert(max_row_candidates <= logit_threads);
  enqueue(queue, "ranking tokens", candidates_kernel, {.grid = dim3(op.logits.num_rows), .threads = logit_threads}, op);
}

void score(Queue& queue, const Score& op) {
  enqueue(queue, "scoring tokens", score_kernel, {.grid = dim3(op.logits.num_rows), .threads = logit_threads}, op);
}

}  // namespace tessera::cuda
