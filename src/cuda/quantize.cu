#include <algorithm>

#include "cuda/quantize.h"
#include "cuda/rehearsal.cuh"

namespace tessera::cuda {
namespace {

constexpr int max_threads = 512;
constexpr int held_pieces = 4;  // that a thread keeps in registers; those of longer rows are read twice

// Only rows that are held whole are rehearsed.
template <class T, bool rehearses>
__global__ void __launch_bounds__(max_threads, 2) quantize_rows_kernel(Matrix rows, QuantizedRows quantized) {
  allow_next_kernel();
  const T* from = row_of<T>(rows, blockIdx.x);

  after_previous_kernel<rehearses>([&](bool real) {
    const int first = unforeseen(threadIdx.x * 8), stride = blockDim.x * 8, first_unheld = first + held_pieces * stride;
    Eight held[held_pieces] = {};
#pragma unroll
    for (int i = 0; i < held_pieces; ++i) {
      if (first + i * stride < rows.num_columns) held[i] = Eight::load_past_l1(from + first + i * stride);
    }
    float largest = 0;
#pragma unroll
    for (int i = 0; i < held_pieces; ++i) largest = fmaxf(largest, held[i].largest_magnitude());
    for (int column = first_unheld; !rehearses && column < rows.num_columns; column += stride) {
      largest = fmaxf(largest, Eight::load_past_l1(from + column).largest_magnitude());
    }

    const float factor = scale_row(quantized, blockIdx.x, largest, real);
#pragma unroll
    for (int i = 0; i < held_pieces; ++i) {
      if (first + i * stride < rows.num_columns)
        held[i].store_codes(quantized.codes, blockIdx.x, first + i * stride, factor, real);
    }
    for (int column = first_unheld; !rehearses && column < rows.num_columns; column += stride) {
      Eight::load_past_l1(from + column).store_codes(quantized.codes, blockIdx.x, column, factor, real);
    }
  });
}

template <class Bits>
__global__ void reorder_columns_kernel(Matrix from, const int32_t* order, Matrix to) {
  struct alignas(4 * sizeof(Bits)) Piece {
    Bits bits[4];
  };
  allow_next_kernel();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
  const int4 at = column < to.num_columns ? *reinterpret_cast<const int4*>(order + column) : int4{};
  wait_for_previous_kernel();
  if (column >= to.num_columns) return;
  const Bits* row = row_of<Bits>(from, blockIdx.x);
  *reinterpret_cast<Piece*>(row_of<Bits>(to, blockIdx.x) + column) = {row[at.x], row[at.y], row[at.z], row[at.w]};
}

}  // namespace

void quantize_rows(Queue& queue, const Matrix& rows, const QuantizedRows& quantized) {
  if (quantized.codes.data == nullptr) return;
  // Few rows are a matter of latency, and get as many threads as they can use.
  const int pieces = rows.num_rows <= 2 * queue.num_sms() ? 1 : held_pieces;
  const int threads = std::min(round_up(ceil_div(rows.num_columns, 8 * pieces), 32), max_threads);
  const bool rehearses = is_rehearsed(rows.num_rows) && rows.num_columns <= 8 * held_pieces * threads;
  with_activations(rows.dtype, [&]<class T> {
    enqueue(queue, "quantizing activations", rehearses ? quantize_rows_kernel<T, true> : quantize_rows_kernel<T, false>,
            {.grid = dim3(rows.num_rows), .threads = threads}, rows, quantized);
  });
}

void reorder_columns(Queue& queue, const Matrix& from, const int32_t* order, const Matrix& to) {
  const auto kernel = size_of(from.dtype) == 1   ? reorder_columns_kernel<uint8_t>
                      : size_of(from.dtype) == 2 ? reorder_columns_kernel<uint16_t>
                                                 : reorder_columns_kernel<uint32_t>;
  enqueue(queue, "reordering activations", kernel,
          {.grid = dim3(to.num_rows, ceil_div(to.num_columns, 4 * max_threads)), .threads = max_threads}, from, order,
          to);
}

}  // namespace tessera::cuda
