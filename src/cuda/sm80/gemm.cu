// The engine's GEMM for sm_80, on the weight blocks, terms and epilogue of Hopper's. Each warpgroup multiplies two
// bands of weights by the block's 16, 64 or 128 input rows. There is one kernel for each of those heights: the kind of
// weight chooses only the inner loop. Where tiles are too few to occupy the chip their depth is split, and the block
// that ends last adds the parts in a fixed order.
#include <algorithm>
#include <type_traits>

#include "cuda/sm80/gemm.cuh"
#include "cuda/sm80/gemm_pieces.cuh"

namespace tessera::cuda {
namespace {

constexpr int own_bands = 2;  // of a warpgroup
constexpr int short_rows = 16, middle_rows = 64, tall_rows = 128;
constexpr int max_splits = 16;

constexpr int num_warpgroups(int rows) { return rows == tall_rows ? 2 : 1; }
constexpr int block_threads(int rows) { return num_warpgroups(rows) * warpgroup_threads; }
constexpr int block_bands(int rows) { return num_warpgroups(rows) * own_bands; }

// Being constexpr, these two serve the host and the device.
template <Half T, class Function>
constexpr void with_piece_for(WeightKind kind, Function function) {
  if (kind == WeightKind::plain) return function(std::type_identity<DirectPiece<T>>{});
  if (kind == WeightKind::w8a16) return function(std::type_identity<IntegerPiece<WeightKind::w8a16, T>>{});
  if (kind == WeightKind::w4a16) return function(std::type_identity<IntegerPiece<WeightKind::w4a16, T>>{});
  function(std::type_identity<Fp8Piece<T>>{});
}

template <class Function>
constexpr void with_piece(const Sm80Gemm& call, Function function) {
  const WeightKind kind = call.problem.blocks.format.kind;
  if (kind == WeightKind::int8) return function(std::type_identity<DirectPiece<int8_t>>{});
  if (call.dtype == DType::fp32) return function(std::type_identity<DirectPiece<float>>{});
  call.dtype == DType::bf16 ? with_piece_for<bf16>(kind, function) : with_piece_for<fp16>(kind, function);
}

struct Header {
  ExpertTiles experts;
  bool is_last;  // of the blocks that share a tile
};

template <class Piece, int rows>
struct Stages {
  struct alignas(128) Stage {
    uint4 inputs[rows * 8];
    Piece pieces[num_warpgroups(rows)][own_bands];
  };
  // A short tile is bound by memory, and keeps 24 KB or more of weights on their way.
  static constexpr int count =
      rows == short_rows ? std::max<int>(3, 47 * 1024 / sizeof(Stage)) : std::min<int>(3, 96 * 1024 / sizeof(Stage));

  Header header;
  Stage stages[count];
};

__device__ int band_of(const GemmProblem& problem, const GemmTile& tile, int index) {
  return tile.expert * problem.blocks.num_bands +
         min(tile.origin.column / mma_rows + index, problem.blocks.num_bands - 1);
}

// `tile` is the warpgroup's. Input rows past its end are not fetched: they reach only sums that are not stored.
template <class Piece, int rows>
__device__ void multiply(const GemmProblem& problem, const GemmTile& tile, Accumulator<rows> (&out)[own_bands]) {
  using Shared = Stages<Piece, rows>;
  using T = typename Piece::Input;
  static_assert(sizeof(Shared) <= sm80_shared_bytes);
  Shared& shared = dynamic_shared<Shared>();
  const unsigned group = num_warpgroups(rows) == 1 ? 0 : threadIdx.x / warpgroup_threads;
  const BlockFormat format = problem.blocks.format;
  const int block_bytes = format.bytes(), depth_bytes = problem.depth * sizeof(T);

  const char* band =
      static_cast<const char*>(problem.weight) + problem.blocks.block_offset_bytes(band_of(problem, tile, 0), 0);
  const int band_bytes =
      (band_of(problem, tile, 1) - band_of(problem, tile, 0)) * problem.blocks.num_steps * block_bytes;
  const int own_row = tile.origin.row + threadIdx.x / 8, own_byte = threadIdx.x % 8 * 16;
  const int64_t row_bytes = problem.in_stride * sizeof(T);
  const char* in = static_cast<const char*>(problem.in) + own_row * row_bytes + own_byte;
  const auto fetch = [&](unsigned step, int stage) {
    const char* block = band + step / Piece::per_block * block_bytes;
    Piece* pieces = shared.stages[stage].pieces[group];
    pieces[0].fetch(block, format, step % Piece::per_block);
    pieces[1].fetch(block + band_bytes, format, step % Piece::per_block);
    const TilePlace<rows> place(shared.stages[stage].inputs, threadIdx.x / 8, own_byte);
    const int valid_bytes = min(max(depth_bytes - static_cast<int>(step) * 128 - own_byte, 0), 16);
    const int64_t stride = unforeseen(row_bytes);
#pragma unroll
    for (int row = 0; row < rows; row += block_threads(rows) / 8) {
      if (own_row + row < tile.end_row) copy_async(place.moved(row, 0), in + step * 128 + row * stride, valid_bytes);
    }
  };

  Accumulator<rows, std::conditional_t<std::same_as<T, int8_t>, int32_t, float>> sums[own_bands] = {};
  run_pipeline<Shared::count>(
      even_part(ceil_div(depth_bytes, 128), blockIdx.y, gridDim.y), fetch, [](int) {},
      [&](int, int stage) {
        multiply_pieces(sums, shared.stages[stage].pieces[group], shared.stages[stage].inputs, format);
      });
#pragma unroll
  for (int i = 0; i < rows / 2; ++i) {
    out[0].values[i] = static_cast<float>(sums[0].values[i]) * Piece::sum_scale;
    out[1].values[i] = static_cast<float>(sums[1].values[i]) * Piece::sum_scale;
  }
}

// True in the one block that then holds the whole tile's sums.
template <int rows>
__device__ bool add_splits(const SplitMemory& memory, Accumulator<rows> (&sums)[own_bands], bool& is_last) {
  constexpr int count = rows / 4;  // fours of a thread
  const auto four = [&](int i) { return sums[i % own_bands].values + i / own_bands * 4; };
  float4* first =
      reinterpret_cast<float4*>(memory.sums) + blockIdx.x * gridDim.y * count * block_threads(rows) + threadIdx.x;
  const auto part = [&](int split, int i) { return first + (split * count + i) * block_threads(rows); };
#pragma unroll
  for (int i = 0; i < count; ++i) __stcg(part(blockIdx.y, i), float4{four(i)[0], four(i)[1], four(i)[2], four(i)[3]});
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(memory.num_finished + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;  // wraps
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return false;
  sums[0] = sums[1] = {};
#pragma unroll(rows == short_rows ? 4 : 1)
  for (int split = 0; split < gridDim.y; ++split) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float4 x = __ldcg(part(split, i));
      four(i)[0] += x.x, four(i)[1] += x.y, four(i)[2] += x.z, four(i)[3] += x.w;
    }
  }
  return true;
}

template <int count>
__device__ void add_floats(const Matrix& addend, ColumnPair<count>& pair) {
  const int low = min(pair.low_index(), addend.num_columns - 1);
  const int high = min(pair.high_index(addend.num_columns), addend.num_columns - 1);
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const float* row = row_of<float>(addend, min(pair.row(i), pair.end_row - 1));
    pair.low[i] += row[low], pair.high[i] += row[high];
  }
}

// Every kind's sums are finished as 8-bit ones are, with scales of 1 where it has none.
struct ScaledSums {
  using Input = int8_t;
  static constexpr float sum_scale = 1;
};

// Goes 16 rows at a time, and moves the sums down after each, since registers cannot be indexed.
template <int rows>
__device__ void store_tile(const Sm80Gemm& call, const GemmTile& tile, Accumulator<rows> (&sums)[own_bands]) {
  constexpr int num_chunks = rows / short_rows, count = Accumulator<short_rows>::count;
  const GemmProblem& problem = call.problem;
  const auto* row_scales = reinterpret_cast<const float*>(static_cast<const char*>(problem.weight) +
                                                          problem.blocks.row_scales_offset_bytes());
#pragma unroll 1
  for (int turn = 0; turn < own_bands * num_chunks; ++turn) {
    Accumulator<short_rows> own;
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const float value = sums[i / (rows / 2)].values[i % (rows / 2)];
      (i < count ? own.values[i] : sums[(i - count) / (rows / 2)].values[(i - count) % (rows / 2)]) = value;
    }
    GemmTile chunk = tile;
    chunk.origin.row += turn % num_chunks * short_rows, chunk.origin.column += turn / num_chunks * mma_rows;
    if (chunk.origin.row >= tile.end_row || chunk.origin.column >= problem.blocks.num_bands * mma_rows) continue;
    const TileTerms<short_rows, ScaledSums> terms(
        problem.terms, chunk,
        problem.blocks.format.has_row_scales() ? row_scales + band_of(problem, chunk, 0) * mma_rows : nullptr,
        problem.out.gated, problem.terms.bias != nullptr);
    const auto epilogue = [&](auto& pair) {
      if (call.float_addend.data != nullptr) add_floats(call.float_addend, pair);
      call.epilogue(pair);
    };
    store_directly(apply_epilogue(terms.apply<short_rows>(own, 0), chunk, problem.out.gated, epilogue), problem.out);
  }
}

// The grid is (tiles, splits). With experts it has as many tiles as any routing could need.
template <int rows>
__global__ void __launch_bounds__(block_threads(rows), rows == short_rows ? 4 : 1)
    gemm_kernel(const __grid_constant__ Sm80Gemm call, TileOrder order) {
  const GemmProblem& problem = call.problem;
  Header& header = dynamic_shared<Header>();
  GemmTile tile{.end_row = problem.out.num_rows};
  if (problem.expert_offsets == nullptr) {
    tile.origin = order[blockIdx.x];
    tile.origin.row *= rows;
  } else {
    const int num_experts = problem.blocks.num_experts;
    if (threadIdx.x < warp_threads) list_expert_tiles<rows>(problem.expert_offsets, num_experts, header.experts);
    __syncthreads();
    if (blockIdx.x >= header.experts.first_tile_rows[num_experts] * order.num_columns) return;
    tile = header.experts.find(blockIdx.x, num_experts, order.num_columns, rows);
  }
  tile.origin.column =
      (tile.origin.column * block_bands(rows) + threadIdx.x / warpgroup_threads * own_bands) * mma_rows;

  Accumulator<rows> sums[own_bands];
  with_piece(call, [&]<class Piece>(std::type_identity<Piece>) {
    if constexpr (rows == tall_rows && std::same_as<Piece, DirectPiece<float>>) {
      __builtin_unreachable();
    } else {
      multiply<Piece>(problem, tile, sums);
    }
  });
  if (rows == tall_rows || gridDim.y == 1 || add_splits(call.splits, sums, header.is_last))
    store_tile(call, tile, sums);
}

template <int rows>
void enqueue_gemm(Queue& queue, const Sm80Gemm& call) {
  const char* doing = "multiplying matrices";
  const GemmProblem& problem = call.problem;
  const int num_rows = problem.out.num_rows, num_experts = problem.blocks.num_experts, threads = block_threads(rows);
  const TileOrder order{num_experts == 1 ? ceil_div(num_rows, rows) : std::min(num_rows, num_rows / rows + num_experts),
                        ceil_div(problem.blocks.num_bands, block_bands(rows))};
  int shared_bytes = 0, num_steps = 0, num_splits = 1;
  with_piece(call, [&]<class Piece>(std::type_identity<Piece>) {
    shared_bytes = sizeof(Stages<Piece, rows>);
    num_steps = ceil_div<int>(problem.depth * sizeof(typename Piece::Input), 128);
  });
  // Launches of every size share the kernel, and a graph may hold earlier ones, so its limit stays the same.
  check(cudaFuncSetAttribute(gemm_kernel<rows>, cudaFuncAttributeMaxDynamicSharedMemorySize, sm80_shared_bytes), doing);
  if (rows < tall_rows && call.splits.sums != nullptr && num_experts == 1) {
    // All splits run at once, and each is long enough to pay for writing its sums.
    int per_sm = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, gemm_kernel<rows>, threads, shared_bytes), doing);
    per_sm = std::min(
        {per_sm, 2 * SplitMemory::tiles_per_sm, SplitMemory::sums_per_sm / (rows * block_bands(rows) * mma_rows)});
    const int most = std::min(per_sm * queue.num_sms() / order.size(), num_steps / (rows == short_rows ? 4 : 8));
    num_splits = std::clamp(most, 1, max_splits);
  }
  const cudaLaunchConfig_t config{dim3(order.size(), num_splits), dim3(threads), static_cast<size_t>(shared_bytes),
                                  queue.stream()};
  check(cudaLaunchKernelEx(&config, gemm_kernel<rows>, call, order), doing);
}

}  // namespace

// Every tile adds an element's products in the same order, so without splits a row gives the same bits in any batch.
void multiply(Queue& queue, const Sm80Gemm& call) {
  const BlockedWeight& blocks = call.problem.blocks;
  const int num_rows = call.problem.out.num_rows, rows_of_expert = ceil_div(num_rows, blocks.num_experts);
  if (rows_of_expert <= short_rows) return enqueue_gemm<short_rows>(queue, call);
  const int num_tall_tiles = ceil_div(num_rows, tall_rows) * ceil_div(blocks.num_bands, block_bands(tall_rows));
  // fp32 is bound by its multiplications, which a taller tile does not spare.
  const bool is_tall =
      call.dtype != DType::fp32 && rows_of_expert > middle_rows && 4 * num_tall_tiles >= 3 * queue.num_sms();
  is_tall ? enqueue_gemm<tall_rows>(queue, call) : enqueue_gemm<middle_rows>(queue, call);
}

}  // namespace tessera::cuda
