// What a GEMM is told, at compile time and at run time, and what it answers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tessera/tile/layout/coord.h"
#include "tessera/tile/types/complex.h"

struct CUstream_st;

namespace tessera::tile {

enum class GemmKernel {
  automatic,  // the first of the next four that suits the types, the chip and the operands
  hopper,     // TMA and wgmma
  sm80,       // cp.async and mma.sync
  wmma,       // Turing's tensor cores
  simt,       // no tensor cores; any types
  gemv,       // reads A once for each column of B
};

// Zeros stand for defaults. A tile, stages or a cluster need a named kernel.
struct GemmConfig {
  GemmKernel kernel = GemmKernel::automatic;
  Coord tile{};     // of D, for one block
  int stages = 0;   // of operands in shared memory
  int cluster = 0;  // Hopper: 1, or 2 blocks that share their loads of B
  bool conjugate_a = false;
  bool conjugate_b = false;
  bool xor_bits = false;   // 1-bit operands: count the bits that differ, and not those set in both
  bool fast_sums = false;  // FP8: leave the sums to FP8 tensor cores, which keep 14 bits on Hopper
};

// A real or complex factor. It is rounded to the type in which the epilogue computes.
struct GemmScalar {
  double real = 0;
  double imag = 0;

  constexpr GemmScalar(double value) : real(value) {}
  template <class T>
  constexpr GemmScalar(Complex<T> value) : real(value.real), imag(value.imag) {}
};

// Where one operand of each product of a batch lies.
struct BatchSpacing {
  int64_t stride = 0;              // in elements; with 0, all share one matrix
  const void* pointers = nullptr;  // or an array in device memory, whose entries take the place of the view's `data`
};

struct GemmBatch {
  int32_t count = 1;
  BatchSpacing a{}, b{}, c{}, d{};
};

// Cuts the depth into parts, whose sums are added in order. Serial parts hand one running sum on; parallel ones each
// leave their own, for a second kernel to add.
struct GemmSplit {
  int32_t count = 1;
  bool parallel = false;
};

struct GemmOptions {
  GemmScalar alpha = 1;
  GemmScalar beta = 0;  // with 0, C is not read
  GemmBatch batch{};
  GemmSplit split{};
  void* workspace = nullptr;  // in device memory, for a split; see gemm_workspace_bytes()
  size_t workspace_bytes = 0;
  CUstream_st* stream = nullptr;
};

// One product of a grouped GEMM. The types are TensorRefs.
template <class A, class B, class D, class C = D>
struct GemmGroup {
  A a;  // [extent.row][depth]
  B b;  // [depth][extent.column]
  C c;
  D d;
  Coord extent;
  int32_t depth = 0;
};

// True if all is well.
struct [[nodiscard]] GemmStatus {
  const char* error = nullptr;  // a sentence, which lives as long as the program

  explicit constexpr operator bool() const { return error == nullptr; }
};

}  // namespace tessera::tile
