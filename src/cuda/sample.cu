// Chooses tokens, one block for each row of logits and with no sort. Top-k and top-p are each a radix search for a
// cut-off. Probabilities are added as integers, so the result does not depend on the order of the additions.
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
  Mass inclusive = value;
  for (int step = 1; step < 32; step *= 2) {
    const Mass earlier = __shfl_up_sync(0xffffffff, inclusive, step);
    if (lane >= step) inclusive += earlier;
  }
  __syncthreads();
  if (lane == 31) of_warp[warp] = inclusive;
  __syncthreads();
  return inclusive - value + reduce_lanes(lane < warp ? of_warp[lane] : 0, 32, Sum{});
}

// Lays each thread's amount end to end, and finds the one that covers `point`, which becomes an offset into it.
__device__ int locate(Mass amount, Mass& point) {
  const Mass before = sum_before(amount);
  const bool covers = before <= point && point < before + amount;
  point = reduce_block(covers ? point - before : 0, Sum{});
  return reduce_block(covers ? static_cast<int>(threadIdx.x) : 0, Sum{});
}

class Distribution {
 public:
  __device__ Distribution(Logits logits, float top, float bottom, float temperature)
      : logits_(logits), top_(top), floor_(bottom), temperature_(temperature) {}

  __device__ void keep_top_k(int k) {
    raise_floor([](float) { return Mass{1}; }, k - 1);
  }

  __device__ void keep_top_p(float p) {
    Mass total = 0;
    logits_.for_each([&](int, float x) { total += mass(x); });
    const auto needed = static_cast<Mass>(ceil(static_cast<double>(reduce_block(total, Sum{})) * p));
    raise_floor([&](float x) { return mass(x); }, max(needed, Mass{1}) - 1);
  }

  // Ids are cut into one run for each thread; the run that holds the point is then searched in the same way.
  __device__ int draw(float unit) const {
    __shared__ Mass of_run[threads];
    const int run_size = round_up(ceil_div(logits_.size, threads), 32), lane = threadIdx.x % 32;
    for (int run = threadIdx.x / 32; run < threads; run += 32) {
      Mass sum = 0;
      const int end = min((run + 1) * run_size, logits_.size);
#pragma unroll 4
      for (int id = run * run_size + lane; id < end; id += 32) sum += mass(logits_.values[id]);
      sum = reduce_lanes(sum, 32, Sum{});
      if (lane == 0) of_run[run] = sum;
    }
    __syncthreads();
    auto point = static_cast<Mass>(static_cast<double>(reduce_block(of_run[threadIdx.x], Sum{})) * unit);
    const int first = locate(of_run[threadIdx.x], point) * run_size, id = first + threadIdx.x;
    return first + locate(threadIdx.x < run_size && id < logits_.size ? mass(logits_.values[id]) : 0, point);
  }

 private:
  static constexpr int mass_bits = 36;  // of the likeliest token; in thirds, a million of them fit 32-bit counters

  __device__ Mass mass(float x) const {
    return x < floor_ ? 0 : __float2ull_rn(fast_exp2((x - top_) / temperature_ * log2_e) * (Mass{1} << mass_bits));
  }

  // Lays the kept logits' amounts end to end from the largest logit down, and drops all below the one at `point`.
  // Each round sorts the candidates into buckets of equal width, and keeps the bucket at that point.
  template <class Amount>
  __device__ void raise_floor(Amount amount_of, Mass point) {
    __shared__ uint32_t buckets[3][threads];  // shared atomics are native only at 32 bits
    float high = top_, low = floor_;
    while (low < high) {
      // Halved, so that the width cannot overflow. `high` falls in the first bucket and `low` does not.
      const float width = 0.5f * high - 0.5f * low;
      const auto bucket_of = [&](float x) {
        return x == low ? threads - 1 : min(static_cast<int>((0.5f * high - 0.5f * x) / width * threads), threads - 1);
      };
      for (auto& third : buckets) third[threadIdx.x] = 0;
      __syncthreads();
      logits_.for_each([&](int, float x) {
        if (x < low || x > high) return;
        const Mass amount = amount_of(x);
        const int bucket = bucket_of(x);
#pragma unroll
        for (int third = 0; third < 3; ++third) {
          const auto part = static_cast<uint32_t>(amount >> 12 * third) & (third < 2 ? 0xfff : ~0u);
          if (part != 0) atomicAdd(&buckets[third][bucket], part);
        }
      });
      __syncthreads();
      Mass amount = 0;
      for (int third = 0; third < 3; ++third) amount += Mass{buckets[third][threadIdx.x]} << 12 * third;
      const int chosen = locate(amount, point);

      uint32_t highest = 0, lowest_inverted = 0;
      logits_.for_each([&](int, float x) {
        if (x < low || x > high || bucket_of(x) != chosen) return;
        highest = max(highest, ordered_bits(x));
        lowest_inverted = max(lowest_inverted, ~ordered_bits(x));
      });
      high = from_ordered_bits(reduce_block(highest, Max{}));
      low = from_ordered_bits(~reduce_block(lowest_inverted, Max{}));
    }
    floor_ = low;
  }

  Logits logits_;
  float top_;
  float floor_;  // logits below it are dropped
  float temperature_;
};

__global__ void __launch_bounds__(threads, 1) sample_kernel(Sample op) {
  wait_for_previous_kernel();
  const SampleRow how = op.batch.samples[blockIdx.x];
  if (how.slice < 0) return;
  const Slice slice = op.batch.slices[how.slice];
  const int position = slice.position + slice.num_tokens;
  const Logits logits{row_of<float>(op.logits, blockIdx.x), op.logits.num_columns};

  const auto [finite, best, own_bottom] = survey(logits);
  int token = finite ? id_of(best) : 0;
  if (finite && how.temperature > 0) {
    const float bottom = from_ordered_bits(~reduce_block(~ordered_bits(own_bottom), Max{}));
    Distribution distribution(logits, logit_of(best), bottom, how.temperature);
    if (how.top_k > 0 && how.top_k < logits.size) distribution.keep_top_k(how.top_k);
    if (how.top_p < 1) distribution.keep_top_p(how.top_p);
    token = distribution.draw(random_unit(how.seed, how.choice, position));
  }
  if (threadIdx.x == 0) {
    op.batch.rows[slice.row] = {token, position};
    op.out[blockIdx.x] = finite ? token : non_finite_token;
  }
}

}  // namespace

void sample(Queue& queue, const Sample& op) {
  static_assert(max_vocab_size < threads * threads);
  if (op.batch.num_samples == 0) return;
  enqueue(queue, "sampling", sample_kernel, {.grid = dim3(op.batch.num_samples), .threads = threads}, op);
}

}  // namespace tessera::cuda
