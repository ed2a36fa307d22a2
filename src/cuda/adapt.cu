// Low-rank adapters, in two launches: down to the ranks, and up again. Tokens go in tiles of 32, and a tile is
// multiplied once for each adapter in it, with the other tokens left out. Operands go straight from global memory to
// the tensor cores: a sum may take its terms in any order, so each lane loads eight neighbouring depths of both.
#include <algorithm>

#include "cuda/common.cuh"
#include "tessera/tile/arch/warp_mma.cuh"

namespace tessera::cuda {
namespace {

constexpr int tile_tokens = 32;
constexpr int step_depth = 32;
constexpr int up_warps = 8;
constexpr int up_columns = 32;  // of a warp

// Calls visit(adapter, a bit for each of its tokens) for the adapters of tile blockIdx.y, `no_adapter` included. Blocks
// along z take them in turn.
template <class Visit>
__device__ void for_each_adapter(const Adapt& op, Visit visit) {
  const int token = blockIdx.y * tile_tokens + threadIdx.x % 32;
  const bool exists = token < op.in.num_rows;
  const int slice = exists ? op.batch.token_slices[token] : -1;
  const int own = slice >= 0 ? op.batch.slices[slice].adapter : no_adapter;
  allow_next_kernel();
  wait_for_previous_kernel();
  for (uint32_t left = __ballot_sync(0xffffffff, exists), turn = 0; left != 0; ++turn) {
    const int adapter = __shfl_sync(0xffffffff, own, __ffs(left) - 1);
    const uint32_t tokens = __ballot_sync(0xffffffff, exists && own == adapter);
    left &= ~tokens;
    if (turn % gridDim.z == blockIdx.z) visit(adapter, tokens);
  }
}

// A warp's sums for 32 tokens and 8 * groups columns. With g = lane / 4, a lane supplies its eight depths of the tokens
// g, g + 8, g + 16 and g + 24, and of column g of each group.
template <Half T, int groups>
struct Sums {
  float4 parts[2][groups] = {};

  __device__ void add(const uint4 (&tokens)[4], const uint4 (&columns)[groups]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 upper = tokens[2 * half], lower = tokens[2 * half + 1];
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const uint4 right = columns[group];
        float* sums = reinterpret_cast<float*>(&parts[half][group]);
        const uint32_t left[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
        warp_product<T>(sums, left, right.x, right.y);
        warp_product<T>(sums, left + 4, right.z, right.w);
      }
    }
  }

  // Of token g + 8 * quarter: columns 2 * (lane % 4) of the group, and the next.
  __device__ float2 pair(int quarter, int group) const {
    const float4 four = parts[quarter / 2][group];
    return quarter % 2 == 0 ? float2{four.x, four.y} : float2{four.z, four.w};
  }
};

template <Half T>
__device__ uint4 load_if(bool wanted, const T* from) {
  return wanted ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

// The grid is (groups of ranks, tiles, turns). A block's warps split the depth, and add their sums in order.
template <Half T, int groups, int warps, int unroll>
__global__ void __launch_bounds__(32 * warps) down_kernel(Adapt op) {
  constexpr int num_pairs = 4 * groups * 32;
  __shared__ float2 of_warp[warps][num_pairs];
  const int lane = threadIdx.x % 32, warp = warp_index();
  const int depth = op.in.num_columns, num_ranks = op.weights.num_parts * op.weights.rank;
  const int first_rank = blockIdx.x * 8 * groups, first_token = blockIdx.y * tile_tokens;
  for_each_adapter(op, [&](int adapter, uint32_t tokens) {
    if (adapter == no_adapter) return;
    const T* in = row_of<T>(op.in, first_token + lane / 4);
    const T* down =
        static_cast<const T*>(op.weights.down) + (int64_t{adapter} * num_ranks + first_rank + lane / 4) * depth;
    Sums<T, groups> sums;
    for (int start = warp * step_depth * unroll; start < depth; start += warps * step_depth * unroll) {
      uint4 left[unroll][4], right[unroll][groups];
#pragma unroll
      for (int step = 0; step < unroll; ++step) {
        const int k = start + step * step_depth + lane % 4 * 8;
#pragma unroll
        for (int i = 0; i < groups; ++i) {
          right[step][i] = load_if(k < depth && first_rank + 8 * i < num_ranks, down + 8 * i * depth + k);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          left[step][i] = load_if(k < depth && (tokens >> (lane / 4 + 8 * i) & 1), in + 8 * i * op.in.stride + k);
        }
      }
#pragma unroll
      for (int step = 0; step < unroll; ++step) sums.add(left[step], right[step]);
    }

#pragma unroll
    for (int i = 0; i < 4 * groups; ++i) of_warp[warp][i * 32 + lane] = sums.pair(i % 4, i / 4);
    __syncthreads();
    for (int i = warp; i < 4 * groups; i += warps) {
      float2 sum{};
#pragma unroll
      for (int other = 0; other < warps; ++other) {
        const float2 part = of_warp[other][i * 32 + lane];
        sum.x += part.x, sum.y += part.y;
      }
      const int token = lane / 4 + i % 4 * 8, rank = first_rank + i / 4 * 8 + lane % 4 * 2;
      if ((tokens >> token & 1) && rank < num_ranks) {
        *reinterpret_cast<float2*>(row_of<float>(op.low, first_token + token) + rank) = sum;
      }
    }
    __syncthreads();
  });
}

// Rounds eight floats, and leaves in them what the rounding lost.
template <Half T>
__device__ uint4 take_rounded(Eight& x) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = pack<T>(x[2 * i], x[2 * i + 1]);
    const float2 taken = unpack<T>(pairs[i]);
    x[2 * i] -= taken.x, x[2 * i + 1] -= taken.y;
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// The grid is (blocks of outputs, tiles, turns); each part of the outputs starts a new block. The fp32 operand is
// multiplied as two 16-bit terms. Columns are dealt to the groups so that each lane ends with eight neighbours.
template <Half T>
__global__ void __launch_bounds__(32 * up_warps, 2) up_kernel(Adapt op) {
  constexpr int groups = up_columns / 8, block_columns = up_warps * up_columns;
  const int lane = threadIdx.x % 32, rank = op.weights.rank, first_token = blockIdx.y * tile_tokens;
  int part = 0, first = blockIdx.x * block_columns, begin = 0, end = op.weights.part_ends[0];
#pragma unroll
  for (int next = 1; next < 3; ++next) {
    if (first < end) break;
    first += end - begin - round_up(end - begin, block_columns);
    part = next, begin = end, end = op.weights.part_ends[next];
  }
  first += warp_index() * up_columns;

  for_each_adapter(op, [&](int adapter, uint32_t tokens) {
    if (first >= end) return;
    const int column = first + lane / 8 * 8 + lane / 4 % 2;  // in group 0; two more in each after it
    const T* up = static_cast<const T*>(op.weights.up) + (int64_t{adapter} * op.out.num_columns + column) * rank;
    const float* low = row_of<float>(op.low, first_token + lane / 4) + part * rank;
    Sums<T, groups> sums;
    for (int start = 0; adapter != no_adapter && start < rank; start += step_depth) {
      const int k = start + lane % 4 * 8;
      uint4 right[groups], leading[4], trailing[4];
#pragma unroll
      for (int i = 0; i < groups; ++i) right[i] = load_if(k < rank && column < end, up + 2 * i * rank + k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool wanted = k < rank && (tokens >> (lane / 4 + 8 * i) & 1);
        Eight x = wanted ? Eight::load(low + 8 * i * op.low.stride + k) : Eight{};
        leading[i] = take_rounded<T>(x), trailing[i] = take_rounded<T>(x);
      }
      sums.add(trailing, right);
      sums.add(leading, right);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Eight y;
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const float2 two = sums.pair(i, group);
        y[2 * group] = two.x, y[2 * group + 1] = two.y;
      }
      const int token = lane / 4 + 8 * i, own_first = first + lane % 4 * 8;
      if ((tokens >> token & 1) && own_first < end) y.store(row_of<T>(op.out, first_token + token) + own_first);
    }
  });
}

// In fp32 a warp makes one element, of the ranks or of the outputs. The grid is (tokens, groups of elements).
template <bool is_up>
__global__ void __launch_bounds__(32 * up_warps) float_kernel(Adapt op) {
  const AdapterWeights& weights = op.weights;
  const int token = blockIdx.x, element = blockIdx.y * up_warps + threadIdx.x / 32;
  const int num_elements = is_up ? op.out.num_columns : weights.num_parts * weights.rank;
  if (element >= num_elements) return;
  const int slice = op.batch.token_slices[token], depth = is_up ? weights.rank : op.in.num_columns;
  const int adapter = slice >= 0 ? op.batch.slices[slice].adapter : no_adapter;
  const int part = element < weights.part_ends[0] ? 0 : element < weights.part_ends[1] ? 1 : 2;
  const float* in = is_up ? row_of<float>(op.low, token) + part * weights.rank : row_of<float>(op.in, token);
  const float* row = static_cast<const float*>(is_up ? weights.up : weights.down) +
                     (int64_t{adapter} * num_elements + element) * depth;
  float sum = 0;
  for (int k = threadIdx.x % 32; adapter != no_adapter && k < depth; k += 32) sum += in[k] * row[k];
  sum = reduce_lanes(sum, 32, Sum{});
  if (threadIdx.x % 32 == 0) row_of<float>(is_up ? op.out : op.low, token)[element] = sum;
}

}  // namespace

void adapt(Queue& queue, const Adapt& op, bool deterministic) {
  const char* doing = "applying adapters";
  const AdapterWeights& weights = op.weights;
  const int num_tiles = ceil_div(op.in.num_rows, tile_tokens), num_ranks = weights.num_parts * weights.rank;
  // Blocks that the chip has room to spare for take other adapters of the same tile.
  const auto grid_of = [&](int across) {
    const int most = std::min({op.batch.num_slices, op.in.num_rows, 8});
    return dim3(across, num_tiles, std::clamp(2 * queue.num_sms() / (across * num_tiles), 1, most));
  };
  int up_blocks = 0;
  for (int part = 0, first = 0; part < weights.num_parts; first = weights.part_ends[part++]) {
    up_blocks += ceil_div(weights.part_ends[part] - first, up_warps * up_columns);
  }
  with_activations(op.out.dtype, [&]<class T> {
    if constexpr (std::same_as<T, float>) {
      const auto over = [&](int count) {
        return Launch{.grid = dim3(op.in.num_rows, ceil_div(count, up_warps)), .threads = 32 * up_warps};
      };
      enqueue(queue, doing, float_kernel<false>, over(num_ranks), op);
      enqueue(queue, doing, float_kernel<true>, over(op.out.num_columns), op);
    } else {
      if (!deterministic && num_ranks / 8 * num_tiles <= queue.num_sms()) {
        enqueue(queue, doing, down_kernel<T, 1, 16, 4>, {.grid = grid_of(num_ranks / 8), .threads = 32 * 16}, op);
      } else {
        enqueue(queue, doing, down_kernel<T, 4, 8, 2>, {.grid = grid_of(ceil_div(num_ranks, 32)), .threads = 32 * 8},
                op);
      }
      enqueue(queue, doing, up_kernel<T>, {.grid = grid_of(up_blocks), .threads = 32 * up_warps}, op);
    }
  });
}

}  // namespace tessera::cuda
