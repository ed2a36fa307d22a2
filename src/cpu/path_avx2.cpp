// The vector layer for AVX2 with FMA and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

TESSERA_BEGIN_TARGET("avx2,fma,f16c")

namespace tessera::cpu {
namespace {

constexpr int lanes = 8;
constexpr int tile_rows = 6;  // 12 sums in 16 registers
using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));

__m128i load_halves(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

Floats splat(float value) { return _mm256_set1_ps(value); }
Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
Floats load(const Bf16* from) { return Floats(Ints(_mm256_cvtepu16_epi32(load_halves(from))) << 16); }
Floats load(const Fp16* from) { return _mm256_cvtph_ps(load_halves(from)); }
uint32_t lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

}  // namespace
}  // namespace tessera::cpu

#include "cpu/kernels/all.h"

TESSERA_END_TARGET

constinit const tessera::cpu::Kernels tessera::cpu::avx2_kernels = all_kernels;
#endif
