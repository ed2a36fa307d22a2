// The way in to the engine's GEMM for sm_80.
#pragma once

#include "cuda/linear.cuh"
#include "cuda/sm80/kernels.h"

namespace tessera::cuda {

struct Sm80Gemm {
  GemmProblem problem;        // only INT8 weights have 8-bit inputs, and w4a8 is packed as w4a16
  DType dtype = DType::bf16;  // of the other inputs
  Matrix float_addend;        // optional; the epilogue adds only 16-bit ones
  Epilogue epilogue;
  SplitMemory splits;
};

void multiply(Sm80Queue& queue, const Sm80Gemm& call);

}  // namespace tessera::cuda
