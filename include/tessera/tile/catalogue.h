// GEMMs that are already compiled, found and run from a description made at run time. Link tessera::tile_catalogue;
// this header needs no CUDA compiler.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tessera/tile/gemm/arguments.h"
#include "tessera/tile/layout/layouts.h"

namespace tessera::tile {

enum class ElementType : uint8_t {
  fp64,
  fp32,
  tf32,
  fp16,
  bf16,
  fp8_e4m3,
  fp8_e5m2,
  int32,
  int8,
  uint8,
  int4,
  uint4,
  uint1,
  complex_fp32,
  complex_fp64,
};

// The enumerator's name.
std::string_view name_of(ElementType type);

// A matrix in device memory. `Void` is void or const void.
template <class Void>
struct AnyMatrix {
  ElementType type = ElementType::fp32;
  Void* data = nullptr;
  AnyMajor layout{};
  Coord extent{};
};

// D = alpha * A * B + beta * C. C has D's type and order. If its data is null, D is its own C.
struct GemmCall {
  AnyMatrix<const void> a{}, b{}, c{};
  AnyMatrix<void> d{};
  GemmOptions options{};
  bool xor_bits = false;   // as in GemmConfig
  bool fast_sums = false;  // allows the entries that have GemmConfig's
};

struct CatalogueEntry {
  std::string_view name;
  GemmConfig config;
  ElementType operands;  // A's and B's
  ElementType sum;
  ElementType result;  // C's and D's
  // Empty if either will do. They are for a row-major D: a column-major one is computed as its transpose.
  std::optional<Major> a_order, b_order;

  GemmStatus (*run)(const GemmCall& call);
  GemmStatus (*can_run)(const GemmCall& call);  // on the current GPU
  size_t (*workspace_bytes)(const GemmCall& call);
};

// For each type, the fastest first.
std::span<const CatalogueEntry> catalogue();

// The first entry that can run the call on the current GPU, or null. It does not look at the workspace, whose size
// depends on the entry.
const CatalogueEntry* find_gemm(const GemmCall& call);

}  // namespace tessera::tile
