// Epilogues for Variants, each beside its meaning in float64. The terms are multiples of a quarter.
#pragma once

#include <cmath>

#include "variant.cuh"

namespace tessera::tile::test {

// Every step that reads memory, in an order that matters.
struct Affine {
  static constexpr double epsilon = 0;

  static auto make(const float* terms, Coord extent) {
    const TensorRef residual{terms, ColumnMajor{extent.row}};
    return Chain{ScaleRows{terms + 1},  AddColumnBias{terms, extent.column},
                 ScaleColumns{terms},   AddRowBias{terms + 2, 1},
                 Clamp{-300.0f, 40.5f}, AddResidual{residual, int64_t{extent.row} * extent.column},
                 Scale{-0.5f},          Relu{}};
  }

  static Number model(Number value, int batch, Coord at, Coord extent, const float* terms) {
    double x = (value.real * terms[at.row + 1] + terms[batch * extent.column + at.column]) * terms[at.column];
    x = std::fmin(std::fmax(x + terms[at.row + 2 + batch], -300), 40.5);
    x += terms[(int64_t{batch} * extent.column + at.column) * extent.row + at.row];
    return {std::fmax(-x / 2, 0), 0};
  }
};

// What follows an 8-bit product in a model.
struct Dequantize {
  static constexpr double epsilon = 0;

  static auto make(const float* terms, Coord) {
    return Chain{ScaleRows{terms}, ScaleColumns{terms + 1}, AddColumnBias{terms + 2}};
  }

  static Number model(Number value, int, Coord at, Coord, const float* terms) {
    return {value.real * terms[at.row] * terms[at.column + 1] + terms[at.column + 2], 0};
  }
};

// A user's functor, which shows the index that it was given.
struct Stamp {
  static constexpr double epsilon = 0;

  template <class Value>
  __device__ Value operator()(Value value, OutputIndex at) const {
    return value + convert<Value>(at.row % 7 - at.column % 5 + 3 * at.batch);
  }

  static Stamp make(const float*, Coord) { return {}; }

  static Number model(Number value, int batch, Coord at, Coord, const float*) {
    return {value.real + (at.row % 7 - at.column % 5 + 3 * batch), value.imag};
  }
};

// Each column has another activation.
struct Activations {
  static constexpr double epsilon = 0x1p-21;

  __device__ float operator()(float x, OutputIndex at) const {
    return at.column % 4 == 0   ? Sigmoid{}(x)
           : at.column % 4 == 1 ? Silu{}(x)
           : at.column % 4 == 2 ? Tanh{}(x)
                                : Gelu{}(x);
  }

  static auto make(const float*, Coord) { return Chain{Scale{0.03125f}, Activations{}}; }

  static Number model(Number value, int, Coord at, Coord, const float*) {
    const double x = value.real / 32;
    const double all[] = {1 / (1 + std::exp(-x)), x / (1 + std::exp(-x)), std::tanh(x),
                          x * std::erfc(-x / std::sqrt(2.0)) / 2};
    return {all[at.column % 4], 0};
  }
};

}  // namespace tessera::tile::test
