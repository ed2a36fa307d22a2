// Runs a Linear on one of the GEMM's instances. Each element type is compiled in a source of its own.
#pragma once

#include <utility>

#include "cuda/common.cuh"
#include "cuda/packed_weight.h"
#include "tessera/tile/gemm/hopper_gemm.cuh"

namespace tessera::cuda {

using Epilogue = Chain<AddBias, ActivateOneOf<Silu, GeluTanh, GeluErf>>;
static_assert(static_cast<int>(Activation::silu) == 1 && static_cast<int>(Activation::gelu_tanh) == 2 &&
              static_cast<int>(Activation::gelu_erf) == 3);

template <Half T>
void linear_as(Queue& queue, const Linear& op, const GemmPlan& plan) {
  constexpr auto instances = []<size_t... index>(std::index_sequence<index...>) {
    return std::array{&HopperGemm<gemm_instances[index], T, Epilogue>::run...};
  }(std::make_index_sequence<gemm_instances.size()>{});

  const Weight& weight = op.weight;
  const GemmProblem problem{.in = op.in.data,
                            .in_stride = op.in.stride,
                            .weight = weight.data,
                            .num_weight_rows = num_packed_rows(weight),
                            .depth = weight.num_inputs,
                            .out = {.data = op.out.data,
                                    .is_fp32 = op.out.dtype == DType::fp32,
                                    .num_rows = op.in.num_rows,
                                    .num_columns = weight.gated ? weight.num_outputs / 2 : weight.num_outputs,
                                    .stride = op.out.stride,
                                    .gated = weight.gated}};
  const Epilogue epilogue{{op.bias, weight.num_outputs}, {static_cast<int>(op.activation)}};
  const GemmLaunch how{.num_splits = plan.num_splits,
                       .num_sms = queue.num_sms(),
                       .stream = queue.stream(),
                       .overlap = queue.next_overlaps()};
  check(instances[plan.instance](problem, epilogue, how), "multiplying matrices");
}

extern template void linear_as<bf16>(Queue&, const Linear&, const GemmPlan&);
extern template void linear_as<fp16>(Queue&, const Linear&, const GemmPlan&);

}  // namespace tessera::cuda
