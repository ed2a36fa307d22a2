// The vector layer for AVX-512 with VNNI, and the two instructions that the path with BF16 adds to it.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

TESSERA_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx2,fma,f16c")

namespace tessera::cpu {
namespace {

constexpr int lanes = 16;
constexpr int tile_rows = 12;  // 24 sums in 32 registers
using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));

__m256i load_halves(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// The forms with a mask compile to the same instructions, and spare GCC 12 a false warning about its own header.
constexpr __mmask16 all_lanes = 0xffff;

Floats splat(float value) { return _mm512_set1_ps(value); }
Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Floats load(const Bf16* from) { return Floats(Ints(_mm512_maskz_cvtepu16_epi32(all_lanes, load_halves(from))) << 16); }
Floats load(const Fp16* from) { return _mm512_maskz_cvtph_ps(all_lanes, load_halves(from)); }
void store(Fp16* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(all_lanes, values, _MM_FROUND_TO_NEAREST_INT));
}
uint32_t lane_bits(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

Ints load_bytes(const void* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(all_lanes, _mm_loadu_si128(static_cast<const __m128i*>(from))));
}

void store_bytes(void* to, Ints values) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(all_lanes, __m512i(values)));
}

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

// In assembly, so that both paths share one target and all their other kernels.
Floats to_pairs(Floats first, Floats second) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
}

Floats multiply_add(Floats a, Floats b, Floats c, Bf16Pair /*in each lane*/) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

}  // namespace
}  // namespace tessera::cpu

#include "cpu/kernels/all.h"
#include "cpu/kernels/pair_product.h"

TESSERA_END_TARGET

constinit const tessera::cpu::Kernels tessera::cpu::avx512_kernels = all_kernels;
constinit const tessera::cpu::Kernels tessera::cpu::avx512_bf16_kernels = pair_kernels;
#endif
