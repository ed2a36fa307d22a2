#include "calibrate/smoothing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "calibrate/rounding.h"

namespace tessera {
namespace {

// How much of the inputs' range SmoothQuant moves into the weights.
constexpr float smoothing_strength = 0.5f;
// AWQ tries this many powers of the inputs' magnitudes, from 0 to 1, on a sample of the rows.
constexpr int num_powers = 11;
constexpr int32_t max_sampled_rows = 512;

using Factors = std::vector<float>;

// Weights that read the same values. Several inputs have one source where query heads share a value head.
struct Readers {
  std::vector<ObservedWeight*> weights;
  std::vector<int32_t> sources;  // for each input
  int32_t num_sources = 0;

  int32_t num_inputs() const { return static_cast<int32_t>(sources.size()); }
};

Readers readers_of(std::span<ObservedWeight> weights) {
  Readers readers{.num_sources = weights.front().values.num_columns()};
  for (ObservedWeight& weight : weights) readers.weights.push_back(&weight);
  readers.sources.resize(readers.num_sources);
  std::iota(readers.sources.begin(), readers.sources.end(), 0);
  return readers;
}

// Relative to the largest, and far enough from 0 that no power of them overflows a 16-bit type.
void normalize(std::vector<float>& sizes) {
  const float largest = std::ranges::max(sizes);
  for (float& size : sizes) size = largest > 0 ? std::max(size / largest, 1e-5f) : 1;
}

// Leaves their geometric mean at 1, so that values keep their usual size.
Factors centered(Factors factors) {
  double mean = 0;
  for (const float factor : factors) mean += std::log(factor) / static_cast<double>(factors.size());
  for (float& factor : factors) factor *= static_cast<float>(std::exp(-mean));
  return factors;
}

Factors balance_ranges(const Readers& readers) {
  std::vector<float> inputs(readers.num_sources), columns(readers.num_sources);
  for (const ObservedWeight* weight : readers.weights) {
    for (int32_t input = 0; input < readers.num_inputs(); ++input) {
      float& largest = inputs[readers.sources[input]];
      largest = std::max(largest, weight->inputs.largest[input]);
    }
    for (int32_t row = 0; row < weight->values.num_rows(); ++row) {
      for (int32_t input = 0; input < readers.num_inputs(); ++input) {
        float& largest = columns[readers.sources[input]];
        largest = std::max(largest, std::abs(weight->values[row][input]));
      }
    }
  }
  normalize(inputs);
  normalize(columns);
  Factors factors(readers.num_sources);
  std::ranges::transform(inputs, columns, factors.begin(), [](float input, float column) {
    return std::pow(input, smoothing_strength) / std::pow(column, 1 - smoothing_strength);
  });
  return centered(std::move(factors));
}

Factors search_powers(Algebra& algebra, const Quantization& how, const Readers& readers) {
  const int32_t size = readers.num_inputs();
  std::vector<float> magnitudes(readers.num_sources);
  std::vector<const float*> rows;
  HostMatrix products(size, size);
  for (const ObservedWeight* weight : readers.weights) {
    for (int32_t input = 0; input < size; ++input) {
      magnitudes[readers.sources[input]] += weight->inputs.magnitudes[input];
      std::transform(products[input], products[input] + size, weight->inputs.products[input], products[input],
                     std::plus());
    }
    for (int32_t row = 0; row < weight->values.num_rows(); ++row) rows.push_back(weight->values[row]);
  }
  normalize(magnitudes);

  HostMatrix errors(std::min<int64_t>(std::ssize(rows), max_sampled_rows), size);
  Factors best(readers.num_sources, 1);
  double least = std::numeric_limits<double>::infinity();
  for (int step = 0; step < num_powers; ++step) {
    Factors factors = magnitudes;
    for (float& factor : factors) factor = std::pow(factor, static_cast<float>(step) / (num_powers - 1));
    factors = centered(std::move(factors));
    algebra.for_each(errors.num_rows(), [&](int32_t row) {
      const float* values = rows[row * rows.size() / errors.num_rows()];
      float* error = errors[row];
      for (int32_t input = 0; input < size; ++input) error[input] = values[input] * factors[readers.sources[input]];
      keep_rounding_errors(how, error, size);
      for (int32_t input = 0; input < size; ++input) error[input] /= factors[readers.sources[input]];
    });
    const std::vector<float> losses = algebra.output_errors(errors, products.view());
    if (const double loss = std::accumulate(losses.begin(), losses.end(), 0.0); loss < least) {
      least = loss;
      best = std::move(factors);
    }
  }
  return best;
}

class Smoother {
 public:
  Smoother(Algebra& algebra, Smoothing method, const Quantization& how, const ModelSpec& spec, DType dtype,
           Layout& layout, ObservedLayer& layer)
      : algebra_(algebra), method_(method), how_(how), spec_(spec), dtype_(dtype), layout_(layout), layer_(layer) {}

  void run() {
    const LayerWeights& vectors = layout_.weights.layers[layer_.index];
    // With a carry, the residual reads the norms too, and has no weight to take the factors back.
    if (spec_.carry == 0) {
      Readers first = readers_of(layer_.weights.qkv);
      const Readers second = readers_of(layer_.weights.mlp_in);
      if (spec_.shared_norm) first.weights.insert(first.weights.end(), second.weights.begin(), second.weights.end());
      Factors factors = smooth_norm(vectors.attention_norm, first);
      if (!spec_.shared_norm) factors = smooth_norm(vectors.mlp_norm, second);
      multiply_columns(layer_.router, factors);
    }

    const Heads heads = spec_.heads;
    Readers mixed = readers_of(layer_.weights.attention_out);
    mixed.num_sources = heads.num_kv * heads.size;
    for (int32_t& source : mixed.sources) {
      source = source / heads.size / (heads.num_query / heads.num_kv) * heads.size + source % heads.size;
    }
    const Factors factors = smooth_last_rows(layer_.weights.qkv[0].values, vectors.qkv.bias, mixed);
    std::ranges::transform(layer_.largest_values, factors, layer_.largest_values.begin(), std::divides());

    // Only a gated MLP has a path to its second weight that passes no activation function.
    for (size_t expert = 0; spec_.gated_mlp && expert < layer_.weights.mlp_in.size(); ++expert) {
      smooth_last_rows(layer_.weights.mlp_in[expert].values, vectors.mlp_in.bias,
                       readers_of({&layer_.weights.mlp_out[expert], 1}));
    }
  }

 private:
  Factors choose(const Readers& readers) {
    return method_ == Smoothing::awq ? search_powers(algebra_, how_, readers) : balance_ranges(readers);
  }

  // The forward pass sees the layout's vectors as constants.
  static float* writable(const float* vector) { return const_cast<float*>(vector); }

  Factors smooth_norm(const Norm& norm, const Readers& readers) {
    Factors factors = choose(readers);
    float* gains = writable(norm.gain);
    for (int32_t i = 0; i < readers.num_sources; ++i) {
      // The factor follows the gain as it will be stored, so that its rounding costs nothing.
      float gain = gains[i] / factors[i] - spec_.gain_offset;
      float stored = 0;
      convert(&gain, DType::fp32, &stored, dtype_, 1);
      convert(&stored, dtype_, &gain, DType::fp32, 1);
      gain += spec_.gain_offset;
      const bool is_usable = std::isnormal(gains[i] / gain);
      factors[i] = is_usable ? gains[i] / gain : 1;
      if (is_usable) gains[i] = gain;
      if (norm.bias != nullptr) writable(norm.bias)[i] /= factors[i];
    }
    apply(readers, factors);
    return factors;
  }

  Factors smooth_last_rows(HostMatrix& maker, const float* bias, const Readers& readers) {
    Factors factors = choose(readers);
    for (int32_t i = 0; i < readers.num_sources; ++i) {
      const int32_t row = maker.num_rows() - readers.num_sources + i;
      for (float& value : std::span(maker[row], maker.num_columns())) value /= factors[i];
      if (bias != nullptr) writable(bias)[row] /= factors[i];
    }
    apply(readers, factors);
    return factors;
  }

  void multiply_columns(HostMatrix& matrix, const Factors& factors) {
    algebra_.for_each(matrix.num_rows(), [&](int32_t row) {
      std::transform(factors.begin(), factors.end(), matrix[row], matrix[row], std::multiplies());
    });
  }

  void apply(const Readers& readers, const Factors& source_factors) {
    Factors factors(readers.num_inputs());
    std::ranges::transform(readers.sources, factors.begin(), [&](int32_t source) { return source_factors[source]; });
    for (ObservedWeight* weight : readers.weights) {
      multiply_columns(weight->values, factors);
      InputStatistics& inputs = weight->inputs;
      std::ranges::transform(inputs.largest, factors, inputs.largest.begin(), std::divides());
      std::ranges::transform(inputs.magnitudes, factors, inputs.magnitudes.begin(), std::divides());
      algebra_.for_each(inputs.products.num_rows(), [&](int32_t row) {
        float* products = inputs.products[row];
        for (size_t column = 0; column < factors.size(); ++column) products[column] /= factors[row] * factors[column];
      });
    }
  }

  Algebra& algebra_;
  Smoothing method_;
  const Quantization& how_;
  const ModelSpec& spec_;
  DType dtype_;
  Layout& layout_;
  ObservedLayer& layer_;
};

}  // namespace

void smooth_layer(Algebra& algebra, Smoothing method, const Quantization& how, const ModelSpec& spec, DType dtype,
                  Layout& layout, ObservedLayer& layer) {
  Smoother(algebra, method, how, spec, dtype, layout, layer).run();
}

}  // namespace tessera
