// Writes weights in their packed form, and reads embeddings from it.
#include "base/random.h"
#include "cuda/common.cuh"
#include "cuda/packed_weight.h"
#include "tessera/tile/layout/tensor_ref.h"

namespace tessera::cuda {
namespace {

struct SeededSource {
  uint64_t seed;
  float deviation;

  __device__ float operator()(int32_t row, int32_t column) const { return random_weight(seed, row, column, deviation); }
};

// One block for each row. The padding that completes a row's last block is zeroed, since the GEMM multiplies it.
template <Half T, class Source>
__global__ void pack_kernel(Weight weight, int32_t first_row, Source source) {
  const int32_t row = blockIdx.x;
  for (int32_t first = threadIdx.x * 8; first < round_up(weight.num_inputs, gemm_depth); first += blockDim.x * 8) {
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = first + i < weight.num_inputs ? static_cast<float>(source(row, first + i)) : 0;
    x.store(static_cast<T*>(weight.data) + packed_offset(weight, first_row + row, first));
  }
}

template <class Source>
void pack_from(Queue& queue, const Weight& weight, int32_t first_row, int32_t num_rows, const Source& source) {
  with_half(weight.dtype, [&]<class T> {
    queue.fence();
    enqueue(queue, "packing weights", pack_kernel<T, Source>, {.grid = dim3(num_rows), .threads = 256}, weight,
            first_row, source);
    queue.fence();
  });
}

template <Half T>
__global__ void embed_kernel(Embed op) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int32_t token = op.batch.tokens[blockIdx.x], position = op.batch.positions[blockIdx.x];
  const auto load = [](const Weight& table, int32_t row, int32_t column) {
    return Eight::load(static_cast<const T*>(table.data) + packed_offset(table, row, column));
  };
  for (int32_t column = threadIdx.x * 8; column < op.table.num_inputs; column += blockDim.x * 8) {
    Eight x = load(op.table, token, column);
    if (op.position_table.data != nullptr) x += load(op.position_table, position, column);
    x.store(row_of<float>(op.residual, blockIdx.x) + column);
  }
}

}  // namespace

void pack_rows(Queue& queue, const Weight& weight, int32_t first_row, const HostRows& rows) {
  const auto pack_as = [&]<class Element> {
    const TensorRef<const Element, Strided> source{static_cast<const Element*>(rows.data),
                                                   {rows.row_stride, rows.column_stride}};
    pack_from(queue, weight, first_row, rows.num_rows, source);
  };
  if (rows.dtype == DType::fp32) {
    pack_as.operator()<float>();
  } else {
    with_half(rows.dtype, pack_as);
  }
}

void randomize(Queue& queue, const Weight& weight, uint64_t seed, float deviation) {
  pack_from(queue, weight, 0, weight.num_outputs, SeededSource{seed, deviation});
}

void embed(Queue& queue, const Embed& op) {
  with_half(op.table.dtype, [&]<class T> {
    enqueue(queue, "embedding tokens", embed_kernel<T>, {.grid = dim3(op.batch.num_tokens), .threads = 512}, op);
  });
}

}  // namespace tessera::cuda
