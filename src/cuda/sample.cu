// Chooses tokens, one block for each row of logits and with no sort. Top-k and top-p are each a radix search for a
// cut-off, nearly always within a shortlist in shared memory, so that the row is read two or three times. Probabilities
// are added as integers, so the result does not depend on the order of the additions.
#include "base/random.h"
#include "cuda/logits.cuh"

namespace tessera::cuda {
namespace {

constexpr int threads = logit_threads;
using Mass = unsigned long long;

// The sum of `value` over the threads before this one.
__device__ Mass sum_before(Mass value) {
  __shared__ Mass of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Mass inclusive = sum_through_lane(value);
  __syncthreads();
  if (lane == 31) of_warp[warp] = inclusive;
  __syncthreads();
  return inclusive - value + reduce_lanes(lane < warp ? of_warp[lane] : 0, 32, Sum{});
}

struct Place {
  int thread;   // negative if the point lies past all the amounts
  Mass offset;  // into that thread's amount
};

// Lays each thread's amount end to end, and finds the one that covers `point`.
__device__ Place locate(Mass amount, Mass point) {
  __shared__ Place found;
  const Mass before = sum_before(amount);
  const bool covers = before <= point && point < before + amount;
  if (covers) found = {static_cast<int>(threadIdx.x), point - before};
  return __syncthreads_or(covers) ? found : Place{-1, 0};
}

struct Shared {
  static constexpr int capacity = 4096;

  union {
    uint32_t buckets[3][threads];  // shared atomics are native only at 32 bits
    Mass of_run[threads];
  };
  float listed_logits[capacity];
  int listed_ids[capacity];
  int num_listed;
};

// The probabilities of a row, as integers.
struct Weights {
  static constexpr int mass_bits = 36;  // of the likeliest token; in thirds, a million of them fit 32-bit counters

  const float* logits;
  float top;
  float floor;  // logits below it are dropped
  float temperature;

  __device__ Mass of(float x) const {
    return x < floor ? 0 : __float2ull_rn(fast_exp2((x - top) / temperature * log2_e) * (Mass{1} << mass_bits));
  }

  __device__ Mass operator()(int id) const { return of(logits[id]); }
};

// To draw, ids are cut into one run for each thread.
__device__ int run_size(int num_ids) { return round_up(ceil_div(num_ids, threads), 32); }

// Returns the mass of this thread's run.
template <class MassOf>
__device__ Mass weigh_runs(Shared& shared, int num_ids, MassOf mass_of) {
  const int size = run_size(num_ids), lane = threadIdx.x % 32;
  __syncthreads();
  for (int run = threadIdx.x / 32; run < threads; run += 32) {
    Mass sum = 0;
    const int end = min((run + 1) * size, num_ids);
#pragma unroll 4
    for (int id = run * size + lane; id < end; id += 32) sum += mass_of(id);
    sum = reduce_lanes(sum, 32, Sum{});
    if (lane == 0) shared.of_run[run] = sum;
  }
  __syncthreads();
  return shared.of_run[threadIdx.x];
}

// Finds the run that holds the point, then the id. Negative if nothing has any mass.
template <class MassOf>
__device__ int draw(Mass of_run, int num_ids, MassOf mass_of, float unit) {
  const Place run = locate(of_run, static_cast<Mass>(static_cast<double>(reduce_block(of_run, Sum{})) * unit));
  if (run.thread < 0) return -1;
  const int size = run_size(num_ids), first = run.thread * size, id = first + threadIdx.x;
  return first + locate(threadIdx.x < size && id < num_ids ? mass_of(id) : 0, run.offset).thread;
}

// Applies a row's options to its logits. It is good only until the next one is made, since they share the shortlist.
class Distribution {
 public:
  __device__ Distribution(Shared& shared, Logits logits, const Survey& row, const SampleRow& how)
      : shared_(shared), size_(logits.size), own_top_(row.own_top) {
    const float top = logit_of(row.best), temperature = how.temperature;
    constexpr float massless = 26;  // e^-26 is under half of 2^-mass_bits
    weights_ = {logits.values, top, fmaxf(top - massless * temperature, banned_logit), temperature};
    if (how.top_k > 0 && how.top_k < size_) keep([](float) { return Mass{1}; }, how.top_k - 1);
    if (how.top_p < 1) {
      const auto needed = static_cast<Mass>(ceil(static_cast<double>(total()) * how.top_p));
      keep([&](float x) { return weights_.of(x); }, max(needed, Mass{1}) - 1);
    }
    if (how.min_p > 0) weights_.floor = fmaxf(weights_.floor, top + temperature * logf(how.min_p));
  }

  __device__ const Weights& weights() const { return weights_; }

  __device__ Mass total() const {
    Mass sum = 0;
    for_each([&](float x) { sum += weights_.of(x); });
    return reduce_block(sum, Sum{});
  }

  __device__ Mass of_own_run() const {
    if (num_listed_ == 0) return weigh_runs(shared_, size_, weights_);
    shared_.of_run[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < num_listed_; i += threads) {
      const Mass mass = weights_.of(shared_.listed_logits[i]);
      if (mass != 0) atomicAdd(&shared_.of_run[shared_.listed_ids[i] / run_size(size_)], mass);
    }
    __syncthreads();
    return shared_.of_run[threadIdx.x];
  }

 private:
  // Every logit from the floor up, and perhaps others.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    if (num_listed_ == 0) Logits{weights_.logits, size_}.for_each([&](int, float x) { visit(x); });
    for (int i = threadIdx.x; i < num_listed_; i += threads) visit(shared_.listed_logits[i]);
  }

  // The cut-off among the threads' own tops is no higher than the row's, and as a rule few logits reach it.
  template <class Amount>
  __device__ void keep(Amount amount_of, Mass point) {
    if (num_listed_ == 0) {
      raise_floor([&](auto visit) { visit(own_top_); }, amount_of, point);
      if (__syncthreads_or(own_top_ < weights_.floor)) make_shortlist();
    }
    raise_floor([&](auto visit) { for_each(visit); }, amount_of, point);
  }

  __device__ void make_shortlist() {
    if (threadIdx.x == 0) shared_.num_listed = 0;
    __syncthreads();
    if (own_top_ >= weights_.floor) {
      Logits{weights_.logits, size_}.for_each([&](int id, float x) {
        if (x < weights_.floor) return;
        const int place = atomicAdd(&shared_.num_listed, 1);
        if (place < Shared::capacity) shared_.listed_logits[place] = x, shared_.listed_ids[place] = id;
      });
    }
    __syncthreads();
    if (shared_.num_listed <= Shared::capacity) num_listed_ = shared_.num_listed;
  }

  // Lays the amounts of the kept logits that `source` visits end to end from the largest logit down, and drops all
  // below the one at `point`, if they reach it. Each round sorts the candidates into buckets of equal width, and keeps
  // the bucket at that point.
  template <class Source, class Amount>
  __device__ void raise_floor(Source source, Amount amount_of, Mass point) {
    float high = weights_.top, low = weights_.floor;
    while (low < high) {
      // Halved, so that the width cannot overflow. `high` falls in the first bucket and `low` does not.
      const float width = 0.5f * high - 0.5f * low;
      const auto bucket_of = [&](float x) {
        return x == low ? threads - 1 : min(static_cast<int>((0.5f * high - 0.5f * x) / width * threads), threads - 1);
      };
      for (auto& third : shared_.buckets) third[threadIdx.x] = 0;
      __syncthreads();
      source([&](float x) {
        if (x < low || x > high) return;
        const Mass amount = amount_of(x);
        const int bucket = bucket_of(x);
#pragma unroll
        for (int third = 0; third < 3; ++third) {
          const auto part = static_cast<uint32_t>(amount >> 12 * third) & (third < 2 ? 0xfff : ~0u);
          if (part != 0) atomicAdd(&shared_.buckets[third][bucket], part);
        }
      });
      __syncthreads();
      Mass amount = 0;
      for (int third = 0; third < 3; ++third) amount += Mass{shared_.buckets[third][threadIdx.x]} << 12 * third;
      const Place chosen = locate(amount, point);
      if (chosen.thread < 0) return;
      point = chosen.offset;

      uint32_t highest = 0, lowest_inverted = 0;
      source([&](float x) {
        if (x < low || x > high || bucket_of(x) != chosen.thread) return;
        highest = max(highest, ordered_bits(x));
        lowest_inverted = max(lowest_inverted, ~ordered_bits(x));
      });
      high = from_ordered_bits(reduce_block(highest, Max{}));
      low = from_ordered_bits(~reduce_block(lowest_inverted, Max{}));
    }
    weights_.floor = low;
  }

  Shared& shared_;
  Weights weights_;
  int size_;
  float own_top_;
  int num_listed_ = 0;  // 0 if there is no shortlist
};

// The draft or its replacement; negative if the guess says nothing about them.
__device__ int judge(Shared& shared, int num_ids, const Weights& own, const Weights& guess, double scale,
                     const SampleRow& how, int position) {
  const double kept = own(how.draft), guessed = guess(how.draft) * scale;
  if (guessed == 0) return -1;
  if (kept > 0 && kept >= guessed * acceptance_unit(how, position)) return how.draft;
  const auto excess = [&](int id) { return __double2ull_ru(fmax(own(id) - __dmul_rn(guess(id), scale), 0.0)); };
  return draw(weigh_runs(shared, num_ids, excess), num_ids, excess, replacement_unit(how, position));
}

__device__ int choose_token(const Sample& op, const SampleRow& how, int position) {
  __shared__ Shared shared;
  const int num_ids = op.logits.num_columns;
  const bool judged = how.temperature > 0 && how.draft >= 0 && how.draft < num_ids;
  Weights guess{};
  Mass guess_total = 0;
  // The draft's row first, if there is one. A loop, so that the long code of a Distribution is there once.
#pragma unroll 1
  for (bool is_guess = judged;; is_guess = false) {
    const Logits logits{is_guess ? row_of<float>(op.draft_logits, how.draft_row) : row_of<float>(op.logits, blockIdx.x),
                        num_ids};
    const Survey row = survey(logits);
    if (!row.finite) return non_finite_token;
    if (how.temperature == 0) return id_of(row.best);
    const Distribution distribution(shared, logits, row, how);
    const Weights& weights = distribution.weights();
    const Mass of_run = distribution.of_own_run();
    if (judged) {
      const Mass total = reduce_block(of_run, Sum{});
      if (is_guess) {
        guess = weights, guess_total = total;
        continue;
      }
      const int token = judge(shared, num_ids, weights, guess, static_cast<double>(total) / guess_total, how, position);
      if (token >= 0) return token;
    }
    return draw(of_run, num_ids, weights, random_unit(how.seed, how.choice, position));
  }
}

__global__ void __launch_bounds__(threads, 1) sample_kernel(Sample op) {
  wait_for_previous_kernel();
  const SampleRow& how = op.batch.samples[blockIdx.x];
  if (how.slice < 0) return;
  const Slice& slice = op.batch.slices[how.slice];
  const int position = slice.position + slice.num_tokens - how.back;
  const int token = choose_token(op, how, position);
  if (threadIdx.x == 0) {
    if (how.back == 0) op.batch.rows[slice.row] = {max(token, 0), position};
    op.out[blockIdx.x] = token;
  }
}

}  // namespace

void sample(Queue& queue, const Sample& op) {
  static_assert(max_vocab_size < threads * threads);
  if (op.batch.num_samples == 0) return;
  enqueue(queue, "sampling", sample_kernel, {.grid = dim3(op.batch.num_samples), .threads = threads}, op);
}

}  // namespace tessera::cuda
