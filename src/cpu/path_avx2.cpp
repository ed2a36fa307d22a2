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
void store(Fp16* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
uint32_t lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

Ints load_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

void store_bytes(void* to, Ints values) {
  const __m256i fours = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

// Four-bit codes are summed in 16 bits. Two products of bytes would saturate there, so those are widened first.
template <int Bits>
Ints add_products(Ints sums, Ints codes, int32_t inputs) {
  const __m256i factors = _mm256_set1_epi32(inputs);
  if (Bits == 4) {
    sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(codes), factors)));
  } else {
    const __m256i even_factors = _mm256_srai_epi16(_mm256_slli_epi16(factors, 8), 8);
    sums += Ints(_mm256_madd_epi16(__m256i(codes & 0x00ff00ff), even_factors));
    sums += Ints(_mm256_madd_epi16(_mm256_srli_epi16(__m256i(codes), 8), _mm256_srai_epi16(factors, 8)));
  }
  asm volatile("" : "+x"(sums));  // or the compiler regroups a block's sums into more than the registers hold
  return sums;
}

template <int Bits>
Ints totals(Ints sums) {
  return Bits == 4 ? Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))) : sums;
}

}  // namespace
}  // namespace tessera::cpu

#include "cpu/kernels/all.h"

TESSERA_END_TARGET

constinit const tessera::cpu::Kernels tessera::cpu::avx2_kernels = all_kernels;
#endif
