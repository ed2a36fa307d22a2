// fill(), transform(), copy() and reference_gemm() for tensors on the GPU. Each queues one kernel and returns.
#pragma once

#include "tessera/tile/reference/device_tensor.h"
#include "tessera/tile/reference/gemm.h"

namespace tessera::tile {
namespace detail {

template <class Visit, class C>
__device__ void for_each_coord(C extent, Visit visit) {
  const int64_t size = volume(extent), stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < size; index += stride) {
    visit(nth_coord(index, extent), index);
  }
}

template <class T, class L, class Pattern>
__global__ void fill_kernel(TensorView<T, L> out, Pattern pattern) {
  for_each_coord(out.extent, [&](CoordOf<L> at, int64_t index) { out[at] = convert<ValueOf<T>>(pattern(at, index)); });
}

template <class T, class L, class Function, class... Inputs>
__global__ void transform_kernel(TensorView<T, L> out, Function function, Inputs... inputs) {
  for_each_coord(out.extent,
                 [&](CoordOf<L> at, int64_t) { out[at] = convert<ValueOf<T>>(function(inputs.load(at)...)); });
}

template <class Out, class... Arguments>
void launch_over(void (*kernel)(Out, Arguments...), cudaStream_t stream, Out out, Arguments... arguments) {
  constexpr int threads = 256, max_blocks = 1 << 16;
  const int64_t blocks = ceil_div(out.size(), threads);
  if (blocks == 0) return;
  void* pointers[] = {&out, &arguments...};
  require_success(cudaLaunchKernel(kernel, blocks < max_blocks ? blocks : max_blocks, threads, pointers, 0, stream),
                  "starting an element-wise kernel");
}

}  // namespace detail

template <class T, class L, class Pattern>
void fill_on_device(TensorView<T, L> out, Pattern pattern, cudaStream_t stream = nullptr) {
  auto value_at = detail::pattern_for<ValueOf<T>>(pattern);
  detail::launch_over(detail::fill_kernel<T, L, decltype(value_at)>, stream, out, value_at);
}

template <class T, class L, class Function, class... Ts, class... Ls>
void transform_on_device(cudaStream_t stream, TensorView<T, L> out, Function function, TensorView<Ts, Ls>... inputs) {
  (detail::require_extent("an input of transform_on_device()", inputs.extent, out.extent), ...);
  detail::launch_over(detail::transform_kernel<T, L, Function, TensorView<Ts, Ls>...>, stream, out, function,
                      inputs...);
}

template <class T, class L, class FromT, class FromL>
void copy_on_device(TensorView<T, L> out, TensorView<FromT, FromL> in, cudaStream_t stream = nullptr) {
  transform_on_device(stream, out, detail::Same{}, in);
}

template <class Accumulator, class Scalar = Accumulator, class A, class B, class C, class D>
void reference_gemm_on_device(A a, B b, C c, D d, const ReferenceOptions<std::type_identity_t<Scalar>>& options = {},
                              cudaStream_t stream = nullptr) {
  fill_on_device(d, detail::gemm_pattern<Accumulator>(a, b, c, d.extent, options), stream);
}

}  // namespace tessera::tile
