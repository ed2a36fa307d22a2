// What the conformance suite is made of: operands in poisoned device memory, and float64 values with error bounds.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/random.h"
#include "cpu/cpu_backend.h"
#include "ops/backend.h"

namespace tessera::conformance {

// The largest relative error of rounding to the type.
constexpr double roundoff(DType dtype) {
  if (dtype == DType::fp32) return 0x1p-24;
  return dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

// The error allowed to an fp32 sum in any order, rounded or truncated, relative to the sum of its terms' magnitudes.
inline double sum_error(int64_t num_terms) { return (std::sqrt(static_cast<double>(num_terms)) + 4) * 0x1p-23; }

// An exact value, and how far from it a correct back end may land.
struct Expected {
  double value = 0;
  double error = 0;

  Expected rounded_to(DType dtype) const {
    const double underflow = dtype == DType::fp16 ? 0x1p-25 : 0x1p-126;
    return {value, error + roundoff(dtype) * (std::abs(value) + error) + underflow};
  }
};

// To the nearest value of the type; fp8 and int8 saturate.
float rounded(double value, DType dtype);

testing::AssertionResult matches(float actual, Expected expected, int row, int column);

class Random {
 public:
  explicit Random(uint64_t seed) : state_(scramble(seed)) {}

  int below(int bound) { return static_cast<int>(next() % bound); }

  // Uniform with mean 0, and exact in `dtype`.
  float value(float deviation, DType dtype);
  std::vector<float> values(int64_t count, float deviation, DType dtype = DType::fp32);
  std::vector<int32_t> permutation(int count);

 private:
  uint64_t next() { return scramble(state_++); }

  uint64_t state_;
};

struct HostMatrix {
  int num_rows = 0;
  int num_columns = 0;
  std::vector<float> values = std::vector<float>(static_cast<size_t>(num_rows) * num_columns);

  float* operator[](int64_t row) { return values.data() + row * num_columns; }
  const float* operator[](int64_t row) const { return values.data() + row * num_columns; }
};

HostMatrix random_matrix(Random& random, int num_rows, int num_columns, float deviation, DType dtype);

testing::AssertionResult same_bits(const HostMatrix& actual, const HostMatrix& expected);
testing::AssertionResult finite_rows(const HostMatrix& matrix, int num_rows);

struct SliceSpec {
  int32_t row = 0;
  int32_t position = 0;
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;  // [page][group]; left out where no cache is involved
  int32_t adapter = no_adapter;
  int32_t prefix_keys = 0;
  int32_t long_context = 0;
};

// Padding is added to reach the `padded_` counts.
struct StepSpec {
  std::vector<SliceSpec> slices;
  std::vector<SampleRow> samples;
  int32_t padded_tokens = 0;
  int32_t padded_slices = 0;
  int32_t padded_samples = 0;
  bool single_tokens = false;
  int32_t num_page_groups = 1;
};

// Which quantized copy of its result an operation is asked for.
struct CopySpec {
  InputCodes codes = InputCodes::none;
  float fixed_scale = 0;
  bool keep_plain = false;
};

// Each type with each row's own scale and with a fixed one that saturates values past `limit`, and with and without
// the plain rows.
std::vector<CopySpec> every_copy(float limit);
std::string describe(const CopySpec& copy);

// QuantizedRows as they were read back.
struct HostCopy {
  DType dtype = DType::fp8;
  HostMatrix codes;
  std::vector<float> scales;  // of each row, even if fixed

  // Whether the code is the nearest one to some value within the bounds.
  testing::AssertionResult matches(Expected expected, int row, int column) const;
};

// A back end and the memory that a test takes from it. Every byte starts as 0xff, a NaN in each floating type.
class Device {
 public:
  Device(std::unique_ptr<Backend> backend, DType dtype);

  Backend* operator->() const { return backend_.get(); }
  DType dtype() const { return workload_.dtype; }
  bool is_gpu() const { return is_gpu_; }
  // Whether a plain weight's inputs are rounded to bf16 first.
  bool multiplies_pairs() const { return has_pairs_ && dtype() == DType::bf16; }
  DType activation_dtype() const { return backend_->activation_dtype(dtype()); }
  const Workload& workload() const { return workload_; }

  void configure(Workload workload);  // its dtype is replaced by the device's
  void synchronize();
  // Frees all but the scratch memory.
  void release();

  std::byte* allocate(int64_t bytes);
  void poison(void* data, int64_t bytes);
  bool is_poison(const void* data, int64_t bytes);

  template <class T>
  T* array(const std::vector<T>& values) {
    auto* data = reinterpret_cast<T*>(allocate(values.size() * sizeof(T)));
    write(data, values);
    return data;
  }

  template <class T>
  void write(const T* data, const std::vector<T>& values) {
    if (!values.empty()) backend_->upload(const_cast<T*>(data), values.data(), values.size() * sizeof(T));
  }

  template <class T>
  std::vector<T> read(const T* data, int64_t count) {
    std::vector<T> values(count);
    backend_->download(values.data(), data, count * sizeof(T));
    return values;
  }

  // Matrices have poison after each row and after the last one. Reading one fails the test if that has changed.
  Matrix matrix(DType dtype, int num_rows, int num_columns);
  Matrix matrix(DType dtype, const HostMatrix& values);
  void write(const Matrix& matrix, const HostMatrix& first_rows);
  HostMatrix read(const Matrix& matrix);

  // Has no data if none is asked for. Reading fails the test unless each of the first rows is finite and, if it has a
  // scale of its own, reaches the largest code or is all 0.
  QuantizedRows quantized(const CopySpec& copy, int num_rows, int num_columns);
  HostCopy read(const QuantizedRows& rows, int num_rows);

  Weight weight(int num_outputs, int num_inputs, bool gated = false);
  Weight weight(const HostMatrix& values, bool gated = false);

  // An uploaded batch with zeroed rows, not yet prepared. `rewrite` gives it other contents with the same counts.
  Batch batch(const StepSpec& step);
  void rewrite(const Batch& batch, const StepSpec& step);
  Batch prepared(const StepSpec& step);

 private:
  std::unique_ptr<Backend> backend_;
  bool is_gpu_ = backend_->info().is_gpu;
  bool has_pairs_ = backend_->info().name.find(name_of(CpuPath::avx512_bf16)) != std::string::npos ||
                    backend_->info().name.find(name_of(CpuPath::amx)) != std::string::npos;
  Workload workload_;
  Buffer scratch_;
  std::vector<Buffer> buffers_;
};

// An operation's result: its plain rows, its quantized copy, or both. Only the first `num_rows` are looked at.
class Result {
 public:
  Result(Device& device, const Matrix& out, const QuantizedRows& quantized, int num_rows);

  // The copy may come from the exact value, or from its rounding to the plain type.
  testing::AssertionResult matches(Expected unrounded, int row, int column) const;
  testing::AssertionResult same_bits(const Result& other) const;

 private:
  DType dtype_;
  HostMatrix plain_;
  HostCopy copy_;
};

struct Target {
  std::optional<CpuPath> cpu_path;  // none for the GPU
  DType dtype = DType::bf16;

  friend std::ostream& operator<<(std::ostream& stream, const Target& target) {
    if (target.cpu_path) return stream << "cpu_" << name_of(*target.cpu_path) << "_" << name_of(target.dtype);
    return stream << "cuda_" << name_of(target.dtype);
  }
};

// Runs on every back end, in every dtype.
class Ops : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  Device& device() { return *device_; }

 private:
  std::optional<Device> device_;
};

// Shapes that only the CPU promises to run.
class CpuOps : public Ops {};

// Shapes too big for a CPU test.
class GpuOps : public Ops {};

}  // namespace tessera::conformance
