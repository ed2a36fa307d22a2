#include "ops/harness.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "base/format.h"
#include "cuda/cuda_backend.h"

namespace tessera::conformance {
namespace {

constexpr std::byte poison_byte{0xff};
constexpr int num_guard_rows = 2;
constexpr int32_t garbage_token = 0x7f7f7f7f;

bool all_poison(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte byte) { return byte == poison_byte; });
}

// A step's arrays as the host uploads them.
struct FlatStep {
  std::vector<Slice> slices;
  std::vector<SampleRow> samples;
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;
};

template <class T>
void pad(std::vector<T>& values, size_t count, T padding) {
  values.resize(std::max(values.size(), count), padding);
}

FlatStep flatten(const StepSpec& step, int page_size) {
  FlatStep flat{.samples = step.samples};
  for (const SliceSpec& slice : step.slices) {
    const auto num_tokens = static_cast<int32_t>(slice.tokens.size());
    const auto first_page = static_cast<int32_t>(flat.pages.size());
    flat.slices.push_back({.row = slice.row,
                           .first_token = static_cast<int32_t>(flat.tokens.size()),
                           .num_tokens = num_tokens,
                           .position = slice.position,
                           .first_page = first_page,
                           .adapter = slice.adapter,
                           .prefix_keys = slice.prefix_keys,
                           .long_context = slice.long_context});
    flat.tokens.insert(flat.tokens.end(), slice.tokens.begin(), slice.tokens.end());
    flat.pages.insert(flat.pages.end(), slice.pages.begin(), slice.pages.end());
    pad(flat.pages, first_page + ceil_div(slice.position + num_tokens, page_size) * step.num_page_groups, 0);
  }
  pad(flat.slices, step.padded_slices, Slice{});
  pad(flat.samples, step.padded_samples, SampleRow{});
  pad(flat.tokens, step.padded_tokens, garbage_token);
  return flat;
}

HostMatrix first_rows(HostMatrix matrix, int num_rows) {
  matrix.num_rows = num_rows;
  matrix.values.resize(static_cast<size_t>(num_rows) * matrix.num_columns);
  return matrix;
}

std::vector<Target> targets(bool cpu, bool gpu) {
  std::vector<Target> all;
  for (const CpuPath path : cpu_paths) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      if (path == CpuPath::avx512_bf16 && dtype != DType::bf16) continue;  // the same kernels as the path before it
      if (path == CpuPath::amx && dtype == DType::fp32) continue;
      if (cpu && path <= best_cpu_path()) all.push_back({path, dtype});
    }
  }
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    if (gpu) all.push_back({std::nullopt, dtype});
  }
  return all;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Ops, testing::ValuesIn(targets(true, true)), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, CpuOps, testing::ValuesIn(targets(true, false)), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, GpuOps, testing::ValuesIn(targets(false, true)), testing::PrintToStringParamName());

void Ops::SetUp() {
  const auto& [cpu_path, dtype] = GetParam();
  if (!cpu_path && !gpu_present()) GTEST_SKIP() << "no GPU";
  device_.emplace(cpu_path ? make_cpu_backend(2, *cpu_path) : make_cuda_backend(0), dtype);
}

float rounded(double value, DType dtype) {
  auto result = static_cast<float>(value);
  std::byte narrow[sizeof result];
  convert(&result, DType::fp32, narrow, dtype, 1);
  convert(narrow, dtype, &result, DType::fp32, 1);
  return result;
}

testing::AssertionResult matches(float actual, Expected expected, int row, int column) {
  if (std::abs(actual - expected.value) <= expected.error) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "row " << row << ", column " << column << " is " << actual << ", not "
                                     << expected.value << " within " << expected.error;
}

testing::AssertionResult same_bits(const HostMatrix& actual, const HostMatrix& expected) {
  for (size_t i = 0; i < expected.values.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual.values.at(i)) == std::bit_cast<uint32_t>(expected.values[i])) continue;
    return testing::AssertionFailure() << "row " << i / expected.num_columns << ", column " << i % expected.num_columns
                                       << " is " << actual.values[i] << ", not " << expected.values[i];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult finite_rows(const HostMatrix& matrix, int num_rows) {
  for (int64_t i = 0; i < int64_t{num_rows} * matrix.num_columns; ++i) {
    if (std::isfinite(matrix.values[i])) continue;
    return testing::AssertionFailure() << "row " << i / matrix.num_columns << ", column " << i % matrix.num_columns
                                       << " is " << matrix.values[i] << ": never written, or made from poison";
  }
  return testing::AssertionSuccess();
}

std::vector<CopySpec> every_copy(float limit) {
  std::vector<CopySpec> all;
  for (const InputCodes codes : {InputCodes::fp8, InputCodes::int8}) {
    for (const float scale : {0.f, symmetric_scale(limit, codes == InputCodes::fp8)}) {
      all.insert(all.end(), {{codes, scale, false}, {codes, scale, true}});
    }
  }
  return all;
}

std::string describe(const CopySpec& copy) {
  if (copy.codes == InputCodes::none) return "no copy";
  return format_text("{} copy, fixed scale {}, plain kept {}", copy.codes == InputCodes::fp8 ? "fp8" : "int8",
                     copy.fixed_scale, copy.keep_plain);
}

testing::AssertionResult HostCopy::matches(Expected expected, int row, int column) const {
  const double error = expected.error + 0x1p-21 * std::abs(expected.value);  // dividing by the scale rounds too
  const float lowest = rounded((expected.value - error) / scales[row], dtype);
  const float highest = rounded((expected.value + error) / scales[row], dtype);
  if (codes[row][column] >= lowest && codes[row][column] <= highest) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "row " << row << ", column " << column << " has the code " << codes[row][column]
                                     << " at scale " << scales[row] << ", not " << lowest << " to " << highest;
}

Result::Result(Device& device, const Matrix& out, const QuantizedRows& quantized, int num_rows)
    : dtype_(out.dtype), plain_(first_rows(device.read(out), num_rows)) {
  if (quantized.codes.data != nullptr) copy_ = device.read(quantized, num_rows);
  if (quantized.codes.data != nullptr && !quantized.keep_plain) plain_ = {};
  EXPECT_TRUE(finite_rows(plain_, plain_.num_rows));
}

testing::AssertionResult Result::matches(Expected unrounded, int row, int column) const {
  const Expected expected = unrounded.rounded_to(dtype_);
  if (plain_.num_rows > 0) {
    testing::AssertionResult plain = conformance::matches(plain_[row][column], expected, row, column);
    if (!plain || copy_.codes.num_rows == 0) return plain;
  }
  return copy_.matches(expected, row, column);
}

testing::AssertionResult Result::same_bits(const Result& other) const {
  if (copy_.scales != other.copy_.scales) return testing::AssertionFailure() << "the scales differ";
  const testing::AssertionResult plain = conformance::same_bits(plain_, other.plain_);
  return plain ? conformance::same_bits(copy_.codes, other.copy_.codes) : plain;
}

float Random::value(float deviation, DType dtype) {
  const float uniform = (static_cast<float>(next() >> 40) * 0x1p-23f - 1) * 1.7320508f * deviation;
  if (dtype == DType::fp32) return uniform;
  if (dtype == DType::fp16 && std::abs(uniform) < 0x1p-14f) return 0;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(uniform) & (dtype == DType::bf16 ? 0xffff0000 : 0xffffe000));
}

std::vector<float> Random::values(int64_t count, float deviation, DType dtype) {
  std::vector<float> all(count);
  for (float& one : all) one = value(deviation, dtype);
  return all;
}

std::vector<int32_t> Random::permutation(int count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

HostMatrix random_matrix(Random& random, int num_rows, int num_columns, float deviation, DType dtype) {
  return {num_rows, num_columns, random.values(int64_t{num_rows} * num_columns, deviation, dtype)};
}

Device::Device(std::unique_ptr<Backend> backend, DType dtype) : backend_(std::move(backend)), workload_{dtype} {
  configure({.heads = {4, 2, 64},
             .width = 8192,
             .page_size = 64,
             .limits = {.max_tokens = 2112, .max_slices = 320, .max_context = 8192, .max_samples = 320},
             .max_ordered_inputs = 1088});
}

void Device::configure(Workload workload) {
  synchronize();
  workload.dtype = dtype();
  workload_ = workload;
  const int64_t bytes = std::max<int64_t>(backend_->scratch_bytes(workload), 1);
  Buffer scratch = backend_->allocate(bytes);
  poison(scratch.get(), bytes);
  backend_->configure(workload, scratch.get());
  scratch_ = std::move(scratch);
}

void Device::synchronize() {
  backend_->mark(0);
  backend_->wait(0);
}

void Device::release() {
  synchronize();
  buffers_.clear();
}

std::byte* Device::allocate(int64_t bytes) {
  std::byte* data = buffers_.emplace_back(backend_->allocate(std::max<int64_t>(bytes, 1))).get();
  poison(data, bytes);
  return data;
}

void Device::poison(void* data, int64_t bytes) {
  auto* start = static_cast<std::byte*>(data);
  const int64_t uploaded = std::min<int64_t>(bytes, 1 << 16);
  write(start, std::vector(uploaded, poison_byte));
  for (int64_t done = uploaded; done < bytes; done *= 2) {
    backend_->copy(start + done, start, std::min(done, bytes - done));
  }
}

bool Device::is_poison(const void* data, int64_t bytes) {
  return all_poison(read(static_cast<const std::byte*>(data), bytes));
}

Matrix Device::matrix(DType dtype, int num_rows, int num_columns) {
  const int64_t stride = size_of(dtype) == 1 ? round_up(num_columns, 16) + 16 : round_up(num_columns, 8) + 8;
  return {allocate((num_rows + num_guard_rows) * stride * size_of(dtype)), dtype, num_rows, num_columns, stride};
}

Matrix Device::matrix(DType dtype, const HostMatrix& values) {
  const Matrix result = matrix(dtype, values.num_rows, values.num_columns);
  write(result, values);
  return result;
}

void Device::write(const Matrix& matrix, const HostMatrix& first_rows) {
  const int64_t row_bytes = matrix.stride * size_of(matrix.dtype);
  std::vector bytes(first_rows.num_rows * row_bytes, poison_byte);
  for (int row = 0; row < first_rows.num_rows; ++row) {
    convert(first_rows[row], DType::fp32, &bytes[row * row_bytes], matrix.dtype, first_rows.num_columns);
  }
  write(static_cast<std::byte*>(matrix.data), bytes);
}

HostMatrix Device::read(const Matrix& matrix) {
  const int64_t row_bytes = matrix.stride * size_of(matrix.dtype);
  const auto bytes = read(static_cast<std::byte*>(matrix.data), (matrix.num_rows + num_guard_rows) * row_bytes);
  HostMatrix values{matrix.num_rows, matrix.num_columns};
  for (int row = 0; row < matrix.num_rows + num_guard_rows; ++row) {
    const auto stored = std::span(bytes).subspan(row * row_bytes, row_bytes);
    const int num_columns = row < matrix.num_rows ? matrix.num_columns : 0;
    if (num_columns > 0) convert(stored.data(), matrix.dtype, values[row], DType::fp32, num_columns);
    if (!all_poison(stored.subspan(num_columns * size_of(matrix.dtype)))) {
      ADD_FAILURE() << "row " << row << " was written outside a " << matrix.num_rows << " x " << matrix.num_columns
                    << " matrix";
      break;
    }
  }
  return values;
}

QuantizedRows Device::quantized(const CopySpec& copy, int num_rows, int num_columns) {
  if (copy.codes == InputCodes::none) return {};
  return {matrix(copy.codes == InputCodes::fp8 ? DType::fp8 : DType::int8, num_rows, num_columns),
          reinterpret_cast<float*>(allocate((num_rows + num_guard_rows) * sizeof(float))), copy.fixed_scale,
          copy.keep_plain};
}

HostCopy Device::read(const QuantizedRows& rows, int num_rows) {
  HostCopy copy{rows.codes.dtype, first_rows(read(rows.codes), num_rows), std::vector(num_rows, rows.fixed_scale)};
  EXPECT_TRUE(finite_rows(copy.codes, num_rows));
  EXPECT_TRUE(is_poison(rows.scales + rows.codes.num_rows, num_guard_rows * sizeof(float)));
  if (rows.fixed_scale != 0 || num_rows == 0) return copy;
  copy.scales = read(rows.scales, num_rows);
  for (int row = 0; row < num_rows; ++row) {
    float largest = 0;
    for (int i = 0; i < copy.codes.num_columns; ++i) largest = std::max(largest, std::abs(copy.codes[row][i]));
    const bool is_full = largest == (copy.dtype == DType::fp8 ? max_fp8 : 127);
    if (is_full ? copy.scales[row] > 0 : largest == 0 && copy.scales[row] == 1) continue;
    ADD_FAILURE() << "row " << row << " has the scale " << copy.scales[row] << ", and codes up to " << largest;
    break;
  }
  return copy;
}

Weight Device::weight(int num_outputs, int num_inputs, bool gated) {
  Weight result{.dtype = dtype(), .num_outputs = num_outputs, .num_inputs = num_inputs, .gated = gated};
  result.data = allocate(backend_->weight_bytes(result));
  return result;
}

Weight Device::weight(const HostMatrix& values, bool gated) {
  const Weight result = weight(values.num_rows, values.num_columns, gated);
  backend_->pack_rows(result, 0, {values[0], DType::fp32, values.num_rows, values.num_columns});
  return result;
}

Batch Device::batch(const StepSpec& step) {
  const FlatStep flat = flatten(step, workload_.page_size);
  const auto integers = [&](size_t count) { return reinterpret_cast<int32_t*>(allocate(count * sizeof(int32_t))); };
  return {.num_tokens = static_cast<int32_t>(flat.tokens.size()),
          .num_slices = static_cast<int32_t>(flat.slices.size()),
          .num_samples = static_cast<int32_t>(flat.samples.size()),
          .page_size = workload_.page_size,
          .single_tokens = step.single_tokens,
          .slices = array(flat.slices),
          .samples = array(flat.samples),
          .tokens = array(flat.tokens),
          .pages = array(flat.pages),
          .positions = integers(flat.tokens.size()),
          .slots = integers(flat.tokens.size() * step.num_page_groups),
          .sampled_from = integers(flat.samples.size()),
          .rows = array(std::vector<RowState>(workload_.limits.max_slices)),
          .num_page_groups = step.num_page_groups,
          .token_slices = integers(flat.tokens.size())};
}

void Device::rewrite(const Batch& batch, const StepSpec& step) {
  const FlatStep flat = flatten(step, workload_.page_size);
  write(batch.slices, flat.slices);
  write(batch.samples, flat.samples);
  write(batch.tokens, flat.tokens);
  write(batch.pages, flat.pages);
}

Batch Device::prepared(const StepSpec& step) {
  const Batch result = batch(step);
  backend_->prepare(result);
  return result;
}

}  // namespace tessera::conformance
