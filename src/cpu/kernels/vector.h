// Loads, stores, reductions and elementary functions on any vector layer. A lane's result never depends on its place.
#pragma once

namespace tessera::cpu {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

inline Floats load(const float* from) {
  Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline Ints load_words(const void* from) {
  Ints vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline Floats to_floats(Ints integers) { return __builtin_convertvector(integers, Floats); }

// decode_fp8() of each lane's low byte.
inline Floats fp8_values(Ints codes) {
  const Ints magnitude = codes & 0x7f;
  const Ints normal = magnitude == 0x7f ? Ints{} + 0x7fc00000 : (magnitude + (120 << 3)) << 20;
  return Floats((magnitude < 8 ? Ints(to_floats(magnitude) * 0x1p-9f) : normal) | codes >> 7 << 31);
}

inline Floats load(const Fp8* from) { return fp8_values(load_bytes(from)); }
inline Floats load(const int8_t* from) { return to_floats(load_bytes(from)); }

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

template <class T>
[[gnu::noinline]] Floats load_few(const T* from, int count) {
  T padded[lanes] = {};
  for (int i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

// These touch only the first `count` elements, if that is less than a vector. The other lanes load as zero.
template <class T>
inline Floats load(const T* from, int count) {
  return count >= lanes ? load(from) : load_few(from, count);
}

inline void store(float* to, Floats vector, int count) {
  if (count >= lanes) return store(to, vector);
  for (int i = 0; i < count; ++i) to[i] = vector[i];
}

template <class T>
inline void widen(const T* from, float* to, int count) {
  int i = 0;
  for (; i + lanes <= count; i += lanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load_few(from + i, count - i), count - i);
}

inline Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_words(numbers);
}

// True in the lanes below `count`.
inline Ints first_lanes(int count) { return lane_numbers() < count; }

// With a NaN on either side, these give `b`.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

template <int Distance, int... Lane>
inline Floats swapped(Floats vector, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
}

template <int Distance = lanes / 2>
inline float sum_of(Floats vector) {
  vector += swapped<Distance>(vector, std::make_integer_sequence<int, lanes>{});
  if constexpr (Distance > 1) return sum_of<Distance / 2>(vector);
  return vector[0];
}

template <int Distance = lanes / 2>
inline float largest_of(Floats vector) {
  vector = larger(vector, swapped<Distance>(vector, std::make_integer_sequence<int, lanes>{}));
  if constexpr (Distance > 1) return largest_of<Distance / 2>(vector);
  return vector[0];
}

// The coefficients start with the constant.
template <class... Rest>
inline Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat(first));
  }
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. Exactly 1 at 0, and 0 below -87; it stops growing at 88, and keeps a NaN.
inline Floats exponential(Floats x) {
  constexpr float rounder = 0x1.8p23f + 127;  // adding it leaves n's biased exponent in the low bits
  constexpr float ln2_high = 0x1.63p-1f;      // short enough that its product with n is exact
  constexpr float ln2_low = 0.6931471805599453 - ln2_high;
  x = splat(88) < x ? splat(88) : x;
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(rounder));
  const Floats n = shifted - rounder;
  const Floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
  const Floats series = polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return x < -87.f ? Floats{} : series * Floats((Ints(shifted) & 0xff) << 23);
}

// cap * tanh(x / cap). Near 0 the quotient would lose its digits, so the series takes over.
inline Floats soft_capped(Floats x, float cap) {
  const Floats u = x / cap;
  const Floats square = u * u;
  const Floats series = polynomial(square, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
  const Floats e = exponential(-2.f * u);
  return square < 0.14f ? x * series : cap * ((1.f - e) / (1.f + e));
}

inline Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::silu:
      return x / (1.f + exponential(-x));
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return x / (1.f + exponential(-1.59576912f * x * polynomial(x * x, 1.f, 0.044715f)));
    case Activation::gelu_erf: {  // Abramowitz and Stegun's 7.1.26 gives erfc within 1.5e-7
      const Floats t = 1.f / polynomial(larger(x, -x), 1.f, 0.3275911f * 0.70710678f);
      const Floats series = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
      const Floats tail = 0.5f * t * series * exponential(-0.5f * x * x);
      return x * (x < 0.f ? tail : 1.f - tail);
    }
  }
  return x;
}

// Calls `visit` with a value of the type that stores `dtype`.
template <class Visit>
void with_element_type(DType dtype, const Visit& visit) {
  if (dtype == DType::fp32) return visit(float{});
  return dtype == DType::bf16 ? visit(Bf16{}) : visit(Fp16{});
}

}  // namespace
}  // namespace tessera::cpu
