// Writes weights in their packed form, rounding them if they are to be quantized, and reads embeddings from it.
#include "base/random.h"
#include "cuda/common.cuh"
#include "cuda/packed_weight.h"
#include "tessera/tile/gemm/products.cuh"
#include "tessera/tile/layout/tensor_ref.h"

namespace tessera::cuda {
namespace {

constexpr int threads = 256;

// Where a row comes from: codes, elements, or failing both, a seed. All of it is in device memory.
struct Source {
  HostCodes codes;
  HostRows elements;
  uint64_t seed = 0;
  float deviation = 0;

  __device__ float element(int32_t row, int32_t column) const {
    if (elements.data == nullptr) return random_weight(seed, row, column, deviation);
    const auto as = [&]<class T>(T) {
      const TensorRef<const T, Strided> rows{static_cast<const T*>(elements.data),
                                             {elements.row_stride, elements.column_stride}};
      return rows(row, column);
    };
    return elements.dtype == DType::fp32 ? as(float{}) : unpack(elements.dtype == DType::bf16, as(uint16_t{})).x;
  }
};

// By one warp.
__device__ GroupScale scale_of_group(const Weight& weight, const Source& source, int32_t row, int32_t group) {
  const Quantization& how = weight.quantization;
  if (source.codes.codes != nullptr) {
    const int64_t at = int64_t{row} * how.num_groups(weight.num_inputs) + group;
    return {source.codes.scales[at], how.zero_points ? source.codes.zero_points[at] : how.codes == Codes::int4 ? 8 : 0};
  }
  const int32_t size = how.group_size == 0 ? weight.num_inputs : how.group_size;
  ValueRange range;
  for (int32_t column = group * size + threadIdx.x % 32; column < min((group + 1) * size, weight.num_inputs);
       column += 32) {
    range.include(source.element(row, column));
  }
  return nearest_scale(how, -reduce_lanes(-range.low, 32, Max{}), reduce_lanes(range.high, 32, Max{}));
}

__device__ uint32_t pack_scale(const Weight& weight, WeightKind kind, GroupScale group) {
  const auto as = [&]<class Product>(Product) { return Product::pack_scale(group.scale, group.zero_point); };
  const bool is_bf16 = weight.dtype == DType::bf16;
  switch (kind) {
    case WeightKind::w8a16:
      return is_bf16 ? as(WideningProduct<WeightKind::w8a16, bf16>{}) : as(WideningProduct<WeightKind::w8a16, fp16>{});
    case WeightKind::w4a16:
      return is_bf16 ? as(WideningProduct<WeightKind::w4a16, bf16>{}) : as(WideningProduct<WeightKind::w4a16, fp16>{});
    case WeightKind::w4a8:
      return as(GroupedProduct<WeightKind::w4a8>{});
    default:
      return as(GroupedProduct<WeightKind::fp8_groups>{});
  }
}

// One block for each row. What completes the row's last step is made finite, since the GEMM multiplies it by zeros.
__global__ void __launch_bounds__(threads) pack_kernel(Weight weight, int32_t first_row, Source source) {
  extern __shared__ unsigned char memory[];
  auto* groups = reinterpret_cast<GroupScale*>(memory);
  const Quantization& how = weight.quantization;
  const BlockedWeight blocks = blocks_of(weight);
  const BlockFormat format = blocks.format;
  const int32_t row = blockIdx.x, to_row = packed_row(weight, first_row + row);
  const auto group_of = [&](int32_t column) {
    return groups[how.group_size == 0 ? 0 : min(column, weight.num_inputs - 1) / how.group_size];
  };
  const auto word_at = [&](int64_t offset_bytes) -> uint32_t& {
    return *reinterpret_cast<uint32_t*>(static_cast<char*>(weight.data) + offset_bytes);
  };

  if (how.codes != Codes::none) {
    for (int32_t group = threadIdx.x / 32; group < how.num_groups(weight.num_inputs); group += threads / 32) {
      const GroupScale scale = scale_of_group(weight, source, row, group);
      if (threadIdx.x % 32 == 0) groups[group] = scale;
    }
    __syncthreads();
  }
  if (format.has_row_scales() && threadIdx.x == 0) {
    word_at(blocks.row_scales_offset_bytes() + int64_t{4} * to_row) = __float_as_uint(groups[0].scale);
  }
  for (int32_t index = threadIdx.x; index < blocks.num_steps * format.scales_per_row; index += threads) {
    word_at(blocks.block_offset_bytes(to_row / 64, index / format.scales_per_row) +
            format.scale_offset_bytes(to_row % 64, index % format.scales_per_row)) =
        pack_scale(weight, format.kind, group_of(index * (format.depth() / format.scales_per_row)));
  }

  const auto code = [&](int32_t column) -> uint32_t {
    if (column >= weight.num_inputs) return how.codes == Codes::int4 ? group_of(column).zero_point : 0;
    if (source.codes.codes != nullptr) return source.codes.codes[int64_t{row} * weight.num_inputs + column];
    const float value = source.element(row, column);
    return how.codes == Codes::none ? pack(weight.dtype == DType::bf16, value, 0)
                                    : nearest_code(how.codes, group_of(column), value);
  };
  for (int32_t index = threadIdx.x; index < blocks.num_steps * format.words_per_row(); index += threads) {
    const int32_t step = index / format.words_per_row(), word = index % format.words_per_row();
    uint32_t bits = 0;
    if (weight.dtype != DType::fp32) {
      for (int place = 0; place < format.codes_per_word(); ++place) {
        bits |= code(step * format.depth() + format.column(word, place)) << place * format.code_bits();
      }
    } else if (index < weight.num_inputs) {
      bits = __float_as_uint(source.element(row, index));
    }
    word_at(blocks.block_offset_bytes(to_row / 64, step) + format.word_offset_bytes(to_row % 64, word)) = bits;
  }
}

void pack_from(Queue& queue, const Weight& weight, int32_t first_row, int32_t num_rows, const Source& source) {
  const int shared_bytes = weight.quantization.num_groups(weight.num_inputs) * sizeof(GroupScale);
  queue.fence();
  enqueue(queue, "packing weights", pack_kernel,
          {.grid = dim3(num_rows), .threads = threads, .shared_bytes = shared_bytes}, weight, first_row, source);
  queue.fence();
}

template <class T>
__global__ void embed_kernel(Embed op) {
  constexpr int count = 16 / sizeof(T);
  using Piece = Packet<count>;
  allow_next_kernel();
  wait_for_previous_kernel();
  const int32_t token = op.batch.tokens[blockIdx.x], position = op.batch.positions[blockIdx.x];
  const auto load = [](const Weight& table, int32_t row, int32_t column) {
    return Piece::load(static_cast<const T*>(table.data) + table_offset(table, row, column));
  };
  for (int32_t column = threadIdx.x * count; column < op.table.num_inputs; column += blockDim.x * count) {
    Piece x;
    if (token < op.table.num_outputs) {
      x = load(op.table, token, column);
#pragma unroll
      for (int i = 0; i < count; ++i) x[i] *= op.scale;
    } else {
      x = Piece::load(row_of<float>(op.virtual_tokens, token - op.table.num_outputs) + column);
    }
    if (op.position_table.data != nullptr) x += load(op.position_table, position, column);
    x.store(row_of<float>(op.residual, blockIdx.x) + column);
  }
}

}  // namespace

void pack_rows(Queue& queue, const Weight& weight, int32_t first_row, const HostRows& rows) {
  pack_from(queue, weight, first_row, rows.num_rows, {.elements = rows});
}

void pack_codes(Queue& queue, const Weight& weight, int32_t first_row, const HostCodes& rows) {
  pack_from(queue, weight, first_row, rows.num_rows, {.codes = rows});
}

void randomize(Queue& queue, const Weight& weight, uint64_t seed, float deviation) {
  pack_from(queue, weight, 0, weight.num_outputs * weight.num_experts, {.seed = seed, .deviation = deviation});
}

void embed(Queue& queue, const Embed& op) {
  with_activations(op.table.dtype, [&]<class T> {
    enqueue(queue, "embedding tokens", embed_kernel<T>, {.grid = dim3(op.batch.num_tokens), .threads = 512}, op);
  });
}

}  // namespace tessera::cuda
