#include <algorithm>

#include "catalogue/element_types.h"
#include "profile/problem.h"
#include "tessera/tile/utilities.cuh"

namespace tessera::tile::profile {
namespace {

using Wide = Complex<double>;

// A prime, so that the samples fall on different places of their tiles.
constexpr int32_t max_samples = 509;

// Integer types get their whole range.
template <class Void>
void fill_uniform(const AnyMatrix<Void>& matrix, uint64_t seed, double limit, bool whole) {
  detail::with_type(matrix.type, [&]<class T>(T) {
    Uniform pattern{seed, -limit, limit, whole};
    if constexpr (element_bits<T> <= 8 && is_integer<T>) {
      pattern.low = detail::IntegerRange<T>::min, pattern.high = detail::IntegerRange<T>::max;
    }
    fill_on_device(TensorView{static_cast<T*>(const_cast<void*>(matrix.data)), matrix.layout, matrix.extent}, pattern);
  });
}

template <class T>
struct Samples {
  TensorView<const T, AnyMajor> matrix;
  Coord count;

  __host__ __device__ T operator()(Coord at, int64_t) const {
    for (int axis = 0; axis < 2; ++axis) {
      if (count[axis] > 1) at[axis] = int64_t{at[axis]} * (matrix.extent[axis] - 1) / (count[axis] - 1);
    }
    return matrix.load(at);
  }
};

template <class Void>
DeviceTensor<Wide> sample(const AnyMatrix<Void>& matrix, Coord count) {
  DeviceTensor<Wide> samples(count);
  detail::with_type(matrix.type, [&]<class T>(T) {
    fill_on_device(samples.view(), Samples<T>{detail::view_of<const T>(matrix), count});
  });
  return samples;
}

template <class T>
Wide rounded_to(Wide value) {
  if constexpr (is_complex<T>) {
    return convert<Wide>(convert<T>(value));
  } else if constexpr (std::is_same_v<T, int32_t>) {
    // The kernels' sums wrap, where convert() would saturate.
    return convert<Wide>(static_cast<int32_t>(convert<int64_t>(value.real)));
  } else {
    return convert<Wide>(convert<T>(value.real));
  }
}

}  // namespace

template <class Void>
AnyMatrix<Void> Problem::allocate(ElementType type, Coord extent, Major order) {
  size_t bytes = 0;
  const int64_t size = std::min(detail::volume(extent), int64_t{1} << 50);
  detail::with_type(type, [&]<class T>(T) { bytes = storage_bytes<T>(size); });
  return {type, memory_.emplace_back(bytes).data(), AnyMajor::packed(extent, order), extent};
}

Problem::Problem(const CatalogueEntry& entry, const Shape& shape) {
  call_ = {.a = allocate<const void>(entry.operands, {shape.m, shape.k}, shape.a_order),
           .b = allocate<const void>(entry.operands, {shape.k, shape.n}, shape.b_order),
           .c = allocate<const void>(entry.result, {shape.m, shape.n}, Major::row),
           .d = allocate<void>(entry.result, {shape.m, shape.n}, Major::row),
           .options = {.beta = static_cast<double>(shape.beta), .split = shape.split},
           .xor_bits = entry.config.xor_bits,
           .fast_sums = entry.config.fast_sums};
  call_.options.workspace_bytes = entry.workspace_bytes(call_);
  call_.options.workspace = memory_.emplace_back(call_.options.workspace_bytes).data();
}

bool Problem::verify(const std::function<void()>& multiply) {
  fill_uniform(call_.a, 1, 2, true), fill_uniform(call_.b, 2, 2, true), fill_uniform(call_.c, 3, 8, true);
  fill_uniform(call_.d, 4, 1000, false);
  multiply();

  const Coord count{std::min(call_.d.extent.row, max_samples), std::min(call_.d.extent.column, max_samples)};
  const int32_t depth = call_.a.extent.column;
  auto a = sample(call_.a, {count.row, depth}), b = sample(call_.b, {depth, count.column}), d = sample(call_.c, count);
  const Wide beta{call_.options.beta.real, 0};
  if (call_.xor_bits) {
    DeviceTensor<uint1_t> a_bits(a.view().extent), b_bits(b.view().extent);
    fill_on_device(a_bits.view(), Samples<uint1_t>{detail::view_of<const uint1_t>(call_.a), a.view().extent});
    fill_on_device(b_bits.view(), Samples<uint1_t>{detail::view_of<const uint1_t>(call_.b), b.view().extent});
    reference_gemm_on_device<Wide>(a_bits.view(), b_bits.view(), d.view(), d.view(), {.beta = beta, .xor_bits = true});
  } else {
    reference_gemm_on_device<Wide>(a.view(), b.view(), d.view(), d.view(), {.beta = beta});
  }
  auto expected = d.to_host();
  Wide (*round)(Wide) = nullptr;
  detail::with_type(call_.d.type, [&]<class T>(T) { round = rounded_to<T>; });
  transform(expected.view(), round, expected.view());
  return equal(sample(call_.d, count).to_host().view(), expected.view());
}

void Problem::randomize() {
  fill_uniform(call_.a, 5, 1, false), fill_uniform(call_.b, 6, 1, false), fill_uniform(call_.c, 7, 1, false);
}

}  // namespace tessera::tile::profile
