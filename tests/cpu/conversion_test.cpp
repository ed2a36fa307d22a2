// Vector kernels widen and round 16-bit numbers in their own ways, which must agree with convert().
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <vector>

#include "cpu/cpu_backend.h"

namespace tessera {
namespace {

class CpuConversion : public testing::TestWithParam<std::tuple<CpuPath, DType>> {
 protected:
  void SetUp() override {
    if (path_ > best_cpu_path()) GTEST_SKIP() << "this processor lacks the path";
    backend_ = make_cpu_backend(1, path_);
    scratch_ = backend_->allocate(backend_->scratch_bytes({}));
    backend_->configure({}, scratch_.get());
  }

  Weight pack(const void* values, DType from, int num_rows, int num_columns) {
    Weight weight{nullptr, dtype_, num_rows, num_columns};
    packed_ = backend_->allocate(backend_->weight_bytes(weight));
    weight.data = packed_.get();
    backend_->pack_rows(weight, 0, {values, from, num_rows, num_columns});
    return weight;
  }

  static void expect_same(const std::vector<float>& actual, const std::vector<float>& expected) {
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_TRUE(std::isnan(expected[i]) ? std::isnan(actual[i]) : actual[i] == expected[i])
          << "number " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }

  CpuPath path_ = std::get<CpuPath>(GetParam());
  DType dtype_ = std::get<DType>(GetParam());
  std::unique_ptr<Backend> backend_;
  Buffer scratch_;
  Buffer packed_;
};

// With one input of 1, `linear` shows each weight as its kernel sees it.
TEST_P(CpuConversion, EveryValueWidensExactly) {
  constexpr int count = 1 << 16;
  std::vector<uint16_t> all(count);
  for (int i = 0; i < count; ++i) all[i] = i;
  float one = 1;
  std::vector<float> actual(count), expected(count);
  backend_->linear({.in = {&one, DType::fp32, 1, 1, 8},
                    .weight = pack(all.data(), dtype_, count, 1),
                    .out = {actual.data(), DType::fp32, 1, count, count}});
  convert(all.data(), dtype_, expected.data(), DType::fp32, count);
  for (float& value : expected) {
    // The instruction that multiplies pairs is defined to read a subnormal number as 0.
    if (path_ >= CpuPath::avx512_bf16 && std::fpclassify(value) == FP_SUBNORMAL) value = 0;
  }
  expect_same(actual, expected);
}

// Both types' ties, and their neighbours, under every sign and exponent. `embed` shows the row as it was stored.
TEST_P(CpuConversion, FloatsRoundToTheNearestEven) {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0x0, 0x1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  const auto count = static_cast<int>(values.size());
  int32_t token = 0;
  std::vector<float> actual(count);
  backend_->embed({.table = pack(values.data(), DType::fp32, 1, count),
                   .batch = {.num_tokens = 1, .tokens = &token},
                   .residual = {actual.data(), DType::fp32, 1, count, count}});
  std::vector<uint16_t> narrow(count);
  convert(values.data(), DType::fp32, narrow.data(), dtype_, count);
  convert(narrow.data(), dtype_, values.data(), DType::fp32, count);
  expect_same(actual, values);
}

INSTANTIATE_TEST_SUITE_P(, CpuConversion,
                         testing::Combine(testing::ValuesIn(cpu_paths), testing::Values(DType::bf16, DType::fp16)),
                         [](const auto& test) {
                           return std::string(name_of(std::get<CpuPath>(test.param))) + "_" +
                                  std::string(name_of(std::get<DType>(test.param)));
                         });

}  // namespace
}  // namespace tessera
