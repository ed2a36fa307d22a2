// What the vector layers of all AVX-512 paths share. The including source has set the target.
#pragma once

#include <immintrin.h>

#include "cpu/kernels.h"

namespace tessera::cpu {
namespace {

constexpr int lanes = 16;
constexpr int tile_rows = 12;  // 24 sums in 32 registers
using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));

inline __m256i load_halves(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// The forms with a mask compile to the same instructions, and spare GCC 12 a false warning about its own header.
constexpr __mmask16 all_lanes = 0xffff;

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats load(const Bf16* from) {
  return Floats(Ints(_mm512_maskz_cvtepu16_epi32(all_lanes, load_halves(from))) << 16);
}
inline Floats load(const Fp16* from) { return _mm512_maskz_cvtph_ps(all_lanes, load_halves(from)); }
inline void store(Fp16* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(all_lanes, values, _MM_FROUND_TO_NEAREST_INT));
}
inline uint32_t lane_bits(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

inline Ints load_bytes(const void* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(all_lanes, _mm_loadu_si128(static_cast<const __m128i*>(from))));
}

inline void store_bytes(void* to, Ints values) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(all_lanes, __m512i(values)));
}

}  // namespace
}  // namespace tessera::cpu
