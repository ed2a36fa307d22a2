// AVX-512 with VNNI, and the instructions that the paths with BF16 and AMX add to it.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

TESSERA_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx2,fma,f16c")

#include "cpu/avx512.h"

namespace tessera::cpu {
namespace {

// GCC 12 copies the sum before and after the intrinsic.
template <int Bits>
Ints add_products(Ints sums, Ints codes, int32_t inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(_mm512_set1_epi32(inputs)));
  return sums;
}

template <int Bits>
Ints totals(Ints sums) {
  return sums;
}

// In assembly, so that the three paths share one target and all their other kernels.
Floats to_pairs(Floats first, Floats second) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
}

Floats multiply_add(Floats a, Floats b, Floats c, Bf16Pair /*in each lane*/) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

struct alignas(64) MatrixShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

void shape_matrices(const MatrixShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
void release_matrices() { asm volatile("tilerelease"); }

template <int Matrix>
void clear_matrix() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Matrix));
}

template <int Matrix>
void load_matrix(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Matrix) : "memory");
}

template <int Matrix>
void store_matrix(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(Matrix) : "memory");
}

template <class Piece, int Sums, int Left, int Right>
void multiply_matrices() {
  if constexpr (std::is_same_v<Piece, PairedInputs>) {  // NOLINT(bugprone-branch-clone): it cannot read assembly
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  }
}

}  // namespace
}  // namespace tessera::cpu

#include "cpu/kernels/all.h"
#include "cpu/kernels/matrix_product.h"
#include "cpu/kernels/pair_product.h"

TESSERA_END_TARGET

constinit const tessera::cpu::Kernels tessera::cpu::avx512_kernels = all_kernels;
constinit const tessera::cpu::Kernels tessera::cpu::avx512_bf16_kernels = pair_kernels;
constinit const tessera::cpu::Kernels tessera::cpu::amx_kernels = matrix_kernels;
#endif
