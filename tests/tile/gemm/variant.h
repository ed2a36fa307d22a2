// One instantiation of the GEMM with its types erased, so that the checks are compiled once, and without nvcc.
#pragma once

#include <cstdint>

#include "tessera/tile/gemm/arguments.h"
#include "tessera/tile/layout/layouts.h"

namespace tessera::tile::test {

using Number = Complex<double>;

// An operand in host or device memory. Its layout is the packed one of `allocated`.
struct Matrix {
  unsigned char* data = nullptr;
  int64_t plane_bytes = 0;  // to the imaginary parts, if they lie apart
  Coord extent;
  Coord allocated;
  Major order = Major::row;  // for a layout that leaves it open
};

struct Storage {
  int bits;  // of an element, in one plane
  bool is_integer, is_complex, is_planar;
  int64_t (*capacity)(const Matrix&);
  Number (*read)(const Matrix&, Coord);
  void (*write)(const Matrix&, Coord, Number);
  Number (*round)(Number);
};

struct Product {
  Matrix a, b, c, d;
};

struct Call {
  const Product* products;
  int count;
  GemmOptions options;
  bool in_place;       // C is D
  const float* terms;  // for the epilogue: as many as all the Ds have elements
  void* scratch;       // device memory for the groups
};

enum class Entry { gemm, grouped, gemv, reduction };

struct Variant {
  const char* name;
  Entry entry;
  GemmConfig config;
  Storage a, b, c, d;
  double sum_epsilon;
  GemmStatus (*run)(const Call&);
  size_t (*workspace_bytes)(const Call&);
  // The epilogue in float64, and how far the device's may be from it for each unit of its result.
  Number (*epilogue)(Number, int batch, Coord at, Coord extent, const float* terms);
  double epilogue_epsilon;
};

// Each program's .cu files add theirs before main().
bool add_variant(const Variant& variant);

}  // namespace tessera::tile::test
