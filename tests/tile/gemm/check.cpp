// The operands, the float64 model and the comparison behind check().
#include "check.h"

#include <cuda_runtime_api.h>

#include <cmath>
#include <memory>
#include <random>
#include <stdexcept>

namespace tessera::tile::test {
namespace {

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using DeviceBytes = std::unique_ptr<void, decltype(&cudaFree)>;

template <class T>
DeviceBytes upload(const std::vector<T>& host) {
  void* memory = nullptr;
  require(cudaMalloc(&memory, host.size() * sizeof(T)));
  require(cudaMemcpy(memory, static_cast<const void*>(host.data()), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  return {memory, cudaFree};
}

// All ones are NaN in every float type.
constexpr unsigned char poison = 0xff;

// One operand of every product, end to end with poison between.
struct Buffer {
  const Storage& storage;
  std::vector<unsigned char> bytes;
  std::vector<Matrix> matrices;
  int64_t stride = 0;  // in elements
  DeviceBytes device{nullptr, cudaFree}, pointers{nullptr, cudaFree};

  Buffer(const Storage& of, const std::vector<Coord>& extents, Alignment alignment, bool column_major) : storage(of) {
    const auto padded = [&](int32_t size) {
      return alignment == Alignment::packed ? size
             : alignment == Alignment::none ? (size + 2) | 1
                                            : round_up(size + 1, 128);
    };
    for (const Coord extent : extents) {
      matrices.push_back({.extent = extent,
                          .allocated = {padded(extent.row), padded(extent.column)},
                          .order = column_major ? Major::column : Major::row});
      stride = std::max(stride, round_up(storage.capacity(matrices.back()) + 1, 128));
    }
    const int64_t skew = alignment == Alignment::none ? ceil_div(8, storage.bits) : 0;
    stride += skew;
    const int64_t plane_bytes = (256 + stride * static_cast<int64_t>(extents.size())) * storage.bits / 8;
    bytes.assign(plane_bytes * (storage.is_planar ? 2 : 1), poison);
    for (size_t i = 0; i < matrices.size(); ++i) {
      matrices[i].data = bytes.data() + (128 + skew + stride * i) * storage.bits / 8;
      matrices[i].plane_bytes = plane_bytes;
    }
  }

  // Returns each matrix's values, row by row.
  std::vector<std::vector<Number>> randomise(bool fractions, std::mt19937& random) {
    const double low = std::max(storage.round({-255, 0}).real, storage.bits > 8 || !storage.is_integer ? -2.0 : -255.0);
    const double high = std::min(storage.round({255, 0}).real, storage.bits > 8 || !storage.is_integer ? 2.0 : 255.0);
    std::uniform_real_distribution<double> uniform(low - 0.5, high + 0.5);
    const auto draw = [&] { return fractions ? uniform(random) : std::round(uniform(random)); };
    std::vector<std::vector<Number>> all;
    for (const Matrix& matrix : matrices) {
      auto& values = all.emplace_back(detail::volume(matrix.extent));
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = storage.round({draw(), storage.is_complex ? draw() : 0});
        storage.write(matrix, detail::nth_coord(static_cast<int64_t>(i), matrix.extent), values[i]);
      }
    }
    return all;
  }

  Matrix within(void* copy, size_t index) const {
    Matrix matrix = matrices[index];
    matrix.data = static_cast<unsigned char*>(copy) + (matrix.data - bytes.data());
    return matrix;
  }

  BatchSpacing send(bool by_pointers) {
    device = upload(bytes);
    if (!by_pointers) return {stride};
    std::vector<void*> all;
    for (size_t i = 0; i < matrices.size(); ++i) {
      all.push_back(within(device.get(), i).data);
      if (storage.is_planar) all.push_back(within(device.get(), i).data + matrices[i].plane_bytes);
    }
    pointers = upload(all);
    return {.pointers = pointers.get()};
  }
};

struct Sum {
  Number value{};
  double magnitude = 0;  // of its terms
};

// One row of A * B.
std::vector<Sum> multiply(const Variant& variant, Size size, const Number* a, const Number* b) {
  std::vector<Sum> sums(size.n);
  for (int32_t k = 0; k < size.k; ++k) {
    const Number x = variant.config.conjugate_a ? conjugate(a[k]) : a[k];
    for (int32_t n = 0; n < size.n; ++n) {
      const Number y = variant.config.conjugate_b ? conjugate(b[k * size.n + n]) : b[k * size.n + n];
      const Number term = variant.config.xor_bits ? Number{x == y ? 0.0 : 1.0, 0} : x * y;
      sums[n].value += term;
      sums[n].magnitude += std::abs(term.real) + std::abs(term.imag);
    }
  }
  return sums;
}

// An integer D narrower than the sums would otherwise saturate everywhere.
Number alpha_for(const Variant& variant) {
  if (variant.d.is_complex) return {2, -1};
  if (!variant.d.is_integer || variant.d.bits == 32) return {2, 0};
  return {std::ldexp(1, variant.d.bits - 2 * variant.a.bits - (variant.a.bits == 1 ? 6 : 3)), 0};
}

std::string describe(Number number) { return std::to_string(number.real) + " + " + std::to_string(number.imag) + "i"; }

}  // namespace

std::string check(const Variant& variant, const Case& test) {
  const bool reduces = variant.entry == Entry::reduction, is_batch = variant.entry != Entry::grouped;
  const auto count = static_cast<int32_t>(test.sizes.size());
  std::vector<Coord> a_extents, b_extents, d_extents;
  for (const Size size : test.sizes) {
    a_extents.push_back({size.m, reduces ? size.n : size.k});
    b_extents.push_back({size.k, size.n});
    d_extents.push_back({size.m, size.n});
  }
  if (reduces) d_extents.resize(1);
  const Alignment d_alignment = variant.entry == Entry::gemv ? Alignment::packed : test.alignment;
  Buffer a(variant.a, a_extents, test.alignment, test.column_major & 1);
  Buffer b(variant.b, b_extents, test.alignment, test.column_major & 2);
  Buffer other_c(variant.c, d_extents, d_alignment, test.column_major & 4);
  Buffer d(variant.d, d_extents, d_alignment, test.column_major & 8);
  const bool in_place = variant.entry == Entry::gemv || (test.in_place && variant.c.read == variant.d.read);
  Buffer& c = in_place ? d : other_c;

  std::mt19937 random(test.sizes[0].m + test.sizes[0].k);
  const auto a_values = a.randomise(test.fractions, random), b_values = b.randomise(test.fractions, random);
  const auto c_values = test.scaled ? c.randomise(test.fractions, random) : decltype(a_values){};
  std::vector<float> terms(d.stride * count + 8);
  for (float& term : terms) term = static_cast<float>(random() % 9) / 4 - 1;

  const Number alpha = test.scaled ? alpha_for(variant) : Number{1, 0};
  const Number beta = test.scaled ? Number{-3, variant.d.is_complex ? 1.0 : 0.0} : Number{0, 0};
  GemmBatch batch{count, a.send(test.pointers), b.send(test.pointers), other_c.send(test.pointers),
                  d.send(test.pointers)};
  if (test.shares_b) batch.b = {};
  if (in_place) batch.c = {};
  if (reduces) batch = {count, batch.a};
  std::vector<Product> products;
  products.reserve(d_extents.size());
  for (size_t i = 0; i < d_extents.size(); ++i) {
    products.push_back({a.within(a.device.get(), i), b.within(b.device.get(), i), c.within(c.device.get(), i),
                        d.within(d.device.get(), i)});
  }
  const DeviceBytes device_terms = upload(terms), scratch = upload(std::vector<char>(256 * products.size()));
  Call call{products.data(),
            count,
            {.alpha = alpha, .beta = beta, .batch = is_batch ? batch : GemmBatch{}, .split = test.split},
            in_place,
            static_cast<const float*>(device_terms.get()),
            scratch.get()};
  call.options.workspace_bytes = variant.workspace_bytes(call);
  std::vector<unsigned char> margin(4096, poison);
  const DeviceBytes workspace =
      upload(std::vector<unsigned char>(call.options.workspace_bytes + margin.size(), poison));
  call.options.workspace = workspace.get();

  if (const GemmStatus status = variant.run(call); !status) return std::string("refused: ") + status.error;
  std::vector<unsigned char> result(d.bytes.size());
  require(cudaMemcpy(result.data(), d.device.get(), result.size(), cudaMemcpyDeviceToHost));
  require(cudaMemcpy(margin.data(), static_cast<char*>(workspace.get()) + call.options.workspace_bytes, margin.size(),
                     cudaMemcpyDeviceToHost));
  if (margin != std::vector<unsigned char>(margin.size(), poison)) return "wrote past the workspace";

  for (int32_t index = 0; index < std::ssize(d_extents); ++index) {
    const Size size = test.sizes[index];
    const Matrix results = d.within(result.data(), index);
    for (int32_t row = 0; row < size.m; ++row) {
      std::vector<Sum> sums(size.n);
      if (!reduces) {
        sums =
            multiply(variant, size, a_values[index].data() + row * size.k, b_values[test.shares_b ? 0 : index].data());
      }
      for (int32_t column = 0; column < size.n; ++column) {
        Sum& sum = sums[column];
        for (int32_t i = 0; i < (reduces ? count : 0); ++i) sum.value += a_values[i][row * size.n + column];
        const Number linear =
            alpha * sum.value + (test.scaled ? beta * c_values[index][row * size.n + column] : Number{});
        const Number exact = variant.epilogue(linear, index, {row, column}, d_extents[index], terms.data());
        // Rounding is monotonic, so the result lies between those of the ends of the error's range.
        double error = variant.epilogue_epsilon * (std::abs(exact.real) + 1);
        if (test.fractions) error += variant.sum_epsilon * std::sqrt(size.k) * sum.magnitude;
        const Number low = variant.d.round(exact - Number{error, error}),
                     high = variant.d.round(exact + Number{error, error});
        const Number got = variant.d.read(results, {row, column});
        if (!(low.real <= got.real && got.real <= high.real && low.imag <= got.imag && got.imag <= high.imag)) {
          return "product " + std::to_string(index) + ", row " + std::to_string(row) + ", column " +
                 std::to_string(column) + " is " + describe(got) + ", not " + describe(exact);
        }
        variant.d.write(results, {row, column}, {});
        variant.d.write(d.matrices[index], {row, column}, {});
      }
    }
  }
  return result == d.bytes ? "" : "wrote outside D";
}

}  // namespace tessera::tile::test
