// The vector layer for any processor, in the compiler's generic vectors.
#include "cpu/kernels.h"

namespace tessera::cpu {
namespace {

constexpr int lanes = 4;
constexpr int tile_rows = 4;  // 8 sums in 16 registers, with room for the products
using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));

Ints load_halves(const void* from) {
  uint16_t __attribute__((vector_size(2 * lanes))) halves;
  std::memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, Ints);
}

Floats splat(float value) { return Floats{value, value, value, value}; }
Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
Floats load(const Bf16* from) { return Floats(load_halves(from) << 16); }

Floats load(const Fp16* from) {
  const Ints bits = load_halves(from);
  const Ints magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const auto subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints non_finite = (magnitude >= 0x7c00) & 0x7f800000;
  return Floats((magnitude < 0x400 ? subnormal : normal) | non_finite | (bits ^ magnitude) << 16);
}

void store(Fp16* to, Floats values) { convert(&values, DType::fp32, to, DType::fp16, lanes); }

uint32_t lane_bits(Ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

using Bytes = int8_t __attribute__((vector_size(lanes)));
using Shorts = int16_t __attribute__((vector_size(4 * lanes)));

Ints load_bytes(const void* from) {
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Ints);
}

void store_bytes(void* to, Ints values) {
  const Bytes bytes = __builtin_convertvector(values, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

Ints add_halves(Ints pairs) { return (pairs << 16 >> 16) + (pairs >> 16); }

// One product of bytes fits in 16 bits, and so does a lane's half of a block's products with four-bit codes.
template <int Bits>
Ints add_products(Ints sums, Ints codes, int32_t inputs) {
  const auto factors = Shorts(Ints{} + inputs);
  const Shorts even = (Shorts(codes) & 0xff) * (factors << 8 >> 8);
  const Shorts odd = (Shorts(codes) >> 8 & 0xff) * (factors >> 8);
  return Bits == 4 ? Ints(Shorts(sums) + even + odd) : sums + add_halves(Ints(even)) + add_halves(Ints(odd));
}

template <int Bits>
Ints totals(Ints sums) {
  return Bits == 4 ? add_halves(sums) : sums;
}

}  // namespace
}  // namespace tessera::cpu

#include "cpu/kernels/all.h"

constinit const tessera::cpu::Kernels tessera::cpu::portable_kernels = all_kernels;
