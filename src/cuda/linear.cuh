// Runs a product on one of the GEMM's instances. The linear_*.cu sources share out the kinds, to compile side by side,
// and include nothing of the engine, so that a change to it does not compile them again.
#pragma once

#include <utility>

#include "cuda/gemm_instances.h"
#include "tessera/tile/gemm/hopper_gemm.cuh"

namespace tessera::cuda {

using namespace tile;
using namespace tile::detail;

using Epilogue = RareThenCommon<Chain<AddMatrix, GeluErf, SoftCap>, SigmoidUnit>;

struct GemmCall {
  int instance = 0;
  GemmProblem problem;
  Epilogue epilogue;
  GemmLaunch how;
};

template <class Product>
cudaError_t run_gemm(const GemmCall& call) {
  cudaError_t status = cudaErrorInvalidValue;
  const auto run_if_chosen = [&]<int index> {
    if constexpr (is_compiled(Product::kind, gemm_instances[index])) {
      if (index != call.instance) return;
      status = HopperGemm<gemm_instances[index], Product, Epilogue>::run(call.problem, call.epilogue, call.how);
    }
  };
  [&]<int... index>(std::integer_sequence<int, index...>) {
    (run_if_chosen.template operator()<index>(), ...);
  }(std::make_integer_sequence<int, gemm_instances.size()>{});
  return status;
}

cudaError_t run_16_bit_gemm(const GemmCall& call, bool is_bf16);
cudaError_t run_8_bit_gemm(const GemmCall& call);
cudaError_t run_widening_gemm(const GemmCall& call, bool is_bf16);

// Every instance fills an SM, so this holds for all.
cudaError_t count_gemm_clusters(int size, int& count);

}  // namespace tessera::cuda
