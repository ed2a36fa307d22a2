// What fill() can write. A pattern maps a coordinate, and its place when the last axis counts fastest, to a number.
// So the layout makes no difference to the values.
#pragma once

#include <cmath>
#include <cstdint>

#include "tessera/detail/scramble.h"
#include "tessera/tile/layout/coord.h"
#include "tessera/tile/types/convert.h"

namespace tessera::tile {
namespace detail {

// Uniform in [0, 1).
TESSERA_HOST_DEVICE constexpr double draw_unit(uint64_t seed, uint64_t counter) {
  return static_cast<double>(scramble(scramble(seed) ^ scramble(counter)) >> 11) * 0x1p-53;
}

template <Coordinate C>
TESSERA_HOST_DEVICE constexpr bool on_diagonal(C at) {
  bool same = true;
  for (int axis = 1; axis < C::rank; ++axis) same = same && at[axis] == at[0];
  return same;
}

}  // namespace detail

// The same bits on the host and the device.
struct Uniform {
  uint64_t seed = 0;
  double low = -1;
  double high = 1;
  bool whole = false;  // round to integers, so that sums are exact in any order

  TESSERA_HOST_DEVICE double draw(uint64_t counter) const {
    const double value = ::fma(detail::draw_unit(seed, counter), high - low, low);
    return whole ? ::rint(value) : value;
  }
};

// The host's and the device's logarithm and cosine may differ in the last bits of a double.
struct Gaussian {
  uint64_t seed = 0;
  double mean = 0;
  double deviation = 1;
  bool whole = false;

  TESSERA_HOST_DEVICE double draw(uint64_t counter) const {
    const double radius = ::sqrt(-2 * ::log(1 - detail::draw_unit(seed, 2 * counter)));
    const double angle = 6.283185307179586 * detail::draw_unit(seed, 2 * counter + 1);
    const double value = ::fma(radius * ::cos(angle), deviation, mean);
    return whole ? ::rint(value) : value;
  }
};

template <class T = double>
struct Constant {
  T value{};

  TESSERA_HOST_DEVICE constexpr T operator()(auto, int64_t) const { return value; }
};

template <class T>
Constant(T) -> Constant<T>;

// `value` where all of a coordinate's parts are equal.
struct Diagonal {
  double value = 1;
  double elsewhere = 0;

  TESSERA_HOST_DEVICE constexpr double operator()(auto at, int64_t) const {
    return detail::on_diagonal(at) ? value : elsewhere;
  }
};

struct Identity {
  TESSERA_HOST_DEVICE constexpr double operator()(auto at, int64_t) const { return detail::on_diagonal(at); }
};

// A linear function of the coordinate.
template <int rank = 2>
struct Ramp {
  double start = 0;
  double slopes[rank] = {};

  template <class C>
  TESSERA_HOST_DEVICE double operator()(C at, int64_t) const {
    static_assert(C::rank == rank, "a ramp needs a slope for each axis of the tensor");
    double value = start;
    for (int axis = 0; axis < rank; ++axis) value = ::fma(slopes[axis], static_cast<double>(at[axis]), value);
    return value;
  }
};

struct Sequential {
  double start = 0;
  double step = 1;

  TESSERA_HOST_DEVICE double operator()(auto, int64_t index) const {
    return ::fma(step, static_cast<double>(index), start);
  }
};

namespace detail {

// A complex element takes two draws.
template <class Value, class Random>
struct Draws {
  Random random;

  TESSERA_HOST_DEVICE auto operator()(auto, int64_t index) const {
    if constexpr (is_complex<Value>) {
      return Complex<double>{random.draw(2 * index), random.draw(2 * index + 1)};
    } else {
      return random.draw(index);
    }
  }
};

template <class Value, class Pattern>
auto pattern_for(const Pattern& pattern) {
  if constexpr (std::is_same_v<Pattern, Uniform> || std::is_same_v<Pattern, Gaussian>) {
    return Draws<Value, Pattern>{pattern};
  } else {
    return pattern;
  }
}

}  // namespace detail
}  // namespace tessera::tile
