// AVX-512 without VNNI, as Skylake has it. Integers are multiplied as in path_avx2.cpp.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

TESSERA_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")

#include "cpu/avx512.h"

namespace tessera::cpu {
namespace {

template <int Bits>
Ints add_products(Ints sums, Ints codes, int32_t inputs) {
  const __m512i factors = _mm512_set1_epi32(inputs);
  if (Bits == 4) {
    sums = Ints(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(codes), factors)));
  } else {
    const __m512i even_factors = _mm512_srai_epi16(_mm512_slli_epi16(factors, 8), 8);
    sums += Ints(_mm512_madd_epi16(__m512i(codes & 0x00ff00ff), even_factors));
    sums += Ints(_mm512_madd_epi16(_mm512_srli_epi16(__m512i(codes), 8), _mm512_srai_epi16(factors, 8)));
  }
  asm volatile("" : "+v"(sums));
  return sums;
}

template <int Bits>
Ints totals(Ints sums) {
  return Bits == 4 ? Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))) : sums;
}

}  // namespace
}  // namespace tessera::cpu

#include "cpu/kernels/all.h"

TESSERA_END_TARGET

constinit const tessera::cpu::Kernels tessera::cpu::avx512_bw_kernels = all_kernels;
#endif
