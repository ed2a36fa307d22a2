#include "calibrate/rounding.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>

namespace tessera {
namespace {

ValueRange range_of(std::span<const float> values) {
  ValueRange range;
  for (const float value : values) range.include(value);
  return range;
}

int32_t group_size_of(const Quantization& how, int32_t num_inputs) {
  return how.group_size == 0 ? num_inputs : std::min(how.group_size, num_inputs);
}

// What `nearest_code` leaves of integer codes, in a form that vectorises: searches round each weight many times.
void write_errors(Codes codes, GroupScale group, std::span<const float> values, float* errors) {
  constexpr float integer_spacing = 0x1.8p23f;  // adding it rounds to a whole number
  const auto lowest = static_cast<float>((codes == Codes::int4 ? 0 : -128) - group.zero_point);
  const auto highest = static_cast<float>((codes == Codes::int4 ? 15 : 127) - group.zero_point);
  const float inverse = 1 / group.scale;
  for (size_t i = 0; i < values.size(); ++i) {
    float steps = values[i] * inverse;
    steps = steps < lowest ? lowest : steps;
    steps = steps > highest ? highest : steps;
    errors[i] = values[i] - (steps + integer_spacing - integer_spacing) * group.scale;
  }
}

float value_of(Codes codes, GroupScale group, uint8_t code) {
  if (codes == Codes::fp8) return decode_fp8(code) * group.scale;
  return static_cast<float>(static_cast<int8_t>(code) - group.zero_point) * group.scale;
}

// L of the reordered products, which are damped until they are positive definite.
HostMatrix factorize(Algebra& algebra, const HostMatrix& products, const std::vector<int32_t>& order) {
  const int32_t size = products.num_rows();
  double mean = 0;
  for (int32_t i = 0; i < size; ++i) mean += double{products[i][i]} / size;
  const auto unit = static_cast<float>(mean > 1e-30 ? 1 / mean : 0);  // no token reaches some experts
  HostMatrix factor(size, size);
  float damping = 0.001f;
  do {
    damping *= 10;
    algebra.for_each(size, [&](int32_t row) {
      for (int32_t column = 0; column <= row; ++column)
        factor[row][column] = products[order[row]][order[column]] * unit;
      factor[row][row] += damping;
    });
  } while (!algebra.cholesky(factor));
  return factor;
}

}  // namespace

float storable_scale(float scale, DType dtype) {
  if (dtype == DType::fp16) scale = std::clamp(scale, 0x1p-24f, 65504.f);
  float stored = 0;
  convert(&scale, DType::fp32, &stored, dtype, 1);
  convert(&stored, dtype, &scale, DType::fp32, 1);
  return scale;
}

std::vector<GroupScale> choose_scales(Algebra& algebra, const Quantization& how, DType dtype, const HostMatrix& values,
                                      const HostMatrix* products) {
  const int32_t num_rows = values.num_rows();
  const int64_t num_groups = how.num_groups(values.num_columns());
  const int32_t group_size = group_size_of(how, values.num_columns());
  std::vector<GroupScale> groups(num_rows * num_groups);
  std::vector<ValueRange> ranges(num_rows);
  const auto scale_for = [&](int32_t row, float kept) {
    const GroupScale group = nearest_scale(how, kept * ranges[row].low, kept * ranges[row].high);
    return GroupScale{storable_scale(group.scale, dtype), group.zero_point};
  };
  for (int32_t group = 0; group < num_groups; ++group) {
    const int32_t first = group * group_size;
    const int32_t count = std::min(group_size, values.num_columns() - first);
    algebra.for_each(num_rows, [&](int32_t row) {
      ranges[row] = range_of(std::span(values[row] + first, count));
      groups[row * num_groups + group] = scale_for(row, 1);
    });
    if (products == nullptr) continue;

    HostMatrix errors(num_rows, count);
    std::vector<GroupScale> tried(num_rows);
    std::vector<float> least(num_rows, std::numeric_limits<float>::infinity());
    for (const float kept : {1.f, 0.96f, 0.92f, 0.88f, 0.84f, 0.8f, 0.72f, 0.64f}) {
      algebra.for_each(num_rows, [&](int32_t row) {
        tried[row] = scale_for(row, kept);
        write_errors(how.codes, tried[row], std::span(values[row] + first, count), errors[row]);
      });
      const std::vector<float> losses = algebra.output_errors(errors, products->block(first, count, first, count));
      for (int32_t row = 0; row < num_rows; ++row) {
        if (losses[row] >= least[row]) continue;
        least[row] = losses[row];
        groups[row * num_groups + group] = tried[row];
      }
    }
  }
  return groups;
}

RoundedWeight round_to_nearest(Algebra& algebra, const Quantization& how, const HostMatrix& values,
                               std::vector<GroupScale> groups) {
  const int64_t num_inputs = values.num_columns();
  const int64_t num_groups = how.num_groups(values.num_columns());
  const int32_t group_size = group_size_of(how, values.num_columns());
  std::vector<uint8_t> codes(values.num_rows() * num_inputs);
  algebra.for_each(values.num_rows(), [&](int32_t row) {
    for (int32_t column = 0; column < num_inputs; ++column) {
      codes[row * num_inputs + column] =
          nearest_code(how.codes, groups[row * num_groups + column / group_size], values[row][column]);
    }
  });
  return {std::move(groups), std::move(codes)};
}

// With products = L * L^T, the output's error is |errors * L|^2. Column j of that depends on the errors of inputs j and
// up, so going from the last input to the first, each can cancel what the later ones left in its column. This is GPTQ's
// result without its inverse.
RoundedWeight round_with_feedback(Algebra& algebra, const Quantization& how, HostMatrix& values,
                                  std::vector<GroupScale> groups, const HostMatrix& products) {
  constexpr int32_t block = 64;
  const int32_t num_rows = values.num_rows();
  const int32_t size = values.num_columns();
  const int64_t num_groups = how.num_groups(size);
  const int32_t group_size = group_size_of(how, size);
  std::vector<int32_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t input) { return products[input][input]; });
  const HostMatrix factor = factorize(algebra, products, order);

  std::vector<uint8_t> codes(int64_t{num_rows} * size);
  HostMatrix errors(num_rows, size);  // in `order`
  HostMatrix left_over(num_rows, block);
  for (int32_t first = (size - 1) / block * block; first >= 0; first -= block) {
    const int32_t end = std::min(first + block, size);
    if (end < size) {
      algebra.multiply(errors.block(0, num_rows, end, size - end),
                       columns_of(factor.block(end, size - end, first, block)), left_over.view());
    }
    algebra.for_each(num_rows, [&](int32_t row) {
      float* sums = left_over[row];
      for (int32_t step = end - first - 1; step >= 0; --step) {
        const float* factors = factor[first + step] + first;
        const int32_t input = order[first + step];
        const GroupScale group = groups[row * num_groups + input / group_size];
        float& value = values[row][input];
        const uint8_t code = nearest_code(how.codes, group, value + sums[step] / factors[step]);
        const float rounded = value_of(how.codes, group, code);
        const float error = errors[row][first + step] = value - rounded;
        codes[int64_t{row} * size + input] = code;
        value = rounded;
        for (int32_t earlier = 0; earlier < step; ++earlier) sums[earlier] += error * factors[earlier];
      }
    });
  }
  return {std::move(groups), std::move(codes)};
}

void keep_rounding_errors(const Quantization& how, float* row, int32_t num_inputs) {
  const int32_t group_size = group_size_of(how, num_inputs);
  for (int32_t first = 0; first < num_inputs; first += group_size) {
    const std::span<const float> values(row + first, std::min(group_size, num_inputs - first));
    const ValueRange range = range_of(values);
    write_errors(how.codes, nearest_scale(how, range.low, range.high), values, row + first);
  }
}

}  // namespace tessera
