// The base layer: element types, JSON limits, files, workspaces and random numbers.
#include <gtest/gtest.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/format.h"
#include "base/json.h"
#include "base/random.h"
#include "base/refuses.h"
#include "base/workspace.h"

namespace tessera {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

uint16_t narrow(float value, DType dtype) {
  uint16_t bits = 0;
  convert(&value, DType::fp32, &bits, dtype, 1);
  return bits;
}

float widen(uint16_t bits, DType dtype) {
  float value = 0;
  convert(&bits, dtype, &value, DType::fp32, 1);
  return value;
}

TEST(DType, EveryValueWidensByItsDefinitionAndRoundsToNearestEven) {
  for (const auto& [dtype, fraction_bits, bias] : {std::tuple{DType::bf16, 7, 127}, {DType::fp16, 10, 15}}) {
    const auto value_of = [fraction_bits = fraction_bits, bias = bias](int bits) {
      const int exponent = bits >> fraction_bits;
      const int significand = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
      return std::ldexp(static_cast<double>(significand), std::max(exponent, 1) - bias - fraction_bits);
    };
    const int infinite = (2 * bias + 1) << fraction_bits;
    for (int bits = 0; bits < infinite; ++bits) {
      const auto value = static_cast<float>(value_of(bits));
      const auto halfway = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
      ASSERT_EQ(widen(bits, dtype), value);
      ASSERT_EQ(narrow(value, dtype), bits);
      ASSERT_EQ(narrow(-value, dtype), bits | 0x8000);
      ASSERT_EQ(narrow(std::nextafter(halfway, 0.f), dtype), bits);
      ASSERT_EQ(narrow(halfway, dtype), bits + bits % 2);
      ASSERT_EQ(narrow(std::nextafter(halfway, infinity), dtype), bits + 1);
    }
    EXPECT_EQ(widen(narrow(-infinity, dtype), dtype), -infinity);
    for (const uint32_t nan : {0x7f800001u, 0x7fffffffu, 0xffffffffu}) {
      EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(nan), dtype), dtype)));
    }
  }
}

TEST(DType, ConvertsBetweenHalvesAtOddAddresses) {
  const std::vector<uint8_t> bf16{0, 0x80, 0x3f, 0x20, 0xc0, 0x80, 0x47};  // 1, -2.5, 65536
  std::vector<uint8_t> fp16(8, 9);
  convert(&bf16[1], DType::bf16, &fp16[1], DType::fp16, 3);
  EXPECT_EQ(fp16, (std::vector<uint8_t>{9, 0x00, 0x3c, 0x00, 0xc1, 0x00, 0x7c, 9}));
}

TEST(Json, DepthIsLimitedOutsideStrings) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(max_json_depth), "x").is_array());
  EXPECT_TRUE(refuses([&] { parse_json(nested(max_json_depth + 1), "line 7"); }, "line 7 is nested more than 128"));
  EXPECT_TRUE(refuses([&] { parse_sorted_json(nested(1'000'000), "x"); }, "nested"));
  EXPECT_EQ(parse_json(R"("\")" + nested(200) + '"', "x"), '"' + nested(200));
  EXPECT_TRUE(refuses([&] { parse_json(R"(["\\",)" + nested(200) + "]", "x"); }, "nested"));
}

TEST(Json, KeysAreLimitedForEachObjectThatKeepsTheirOrder) {
  const auto object = [](int num_keys) {
    std::string text = "{";
    for (int i = num_keys; i > 0; --i) text += format_text(R"("{}":{{"a:":0}}{})", i, i > 1 ? "," : "}");
    return text;
  };
  EXPECT_EQ(parse_json("[" + object(3) + "," + object(max_json_keys) + "]", "x")[1].begin().key(), "4096");
  EXPECT_TRUE(refuses([&] { parse_json(object(max_json_keys + 1), "x"); }, "more than 4096 keys"));
  EXPECT_EQ(parse_sorted_json(object(max_json_keys + 1), "x").size(), max_json_keys + 1);
}

TEST(Json, BadTextGetsAShortMessage) {
  const std::string long_word(100'000, 'a');
  for (const std::string& text : {std::string(), std::string("]]"), std::string("{\"a\":1,}"), std::string("\"\xff\""),
                                  std::string(1000, '9'), '"' + long_word}) {
    EXPECT_TRUE(refuses([&] { parse_json(text, "config.json"); }, "config.json is not valid JSON: "));
  }
}

TEST(Files, AByteOrderMarkGoesAndTheRestStays) {
  const std::filesystem::path path = testing::TempDir() + "tessera-base-" + std::to_string(getpid());
  std::ofstream(path) << "\xEF\xBB\xBF\r\n{\"a\": 1}\r\n";
  EXPECT_EQ(read_text_file(path), "\r\n{\"a\": 1}\r\n");
  EXPECT_EQ(read_json_file(path).at("a"), 1);
  std::ofstream(path) << "[]";
  EXPECT_TRUE(refuses([&] { read_json_file(path); }, "must hold a JSON object"));
  std::ofstream(path) << "";
  EXPECT_EQ(read_text_file(path), "");
  std::filesystem::remove(path);
  EXPECT_TRUE(refuses([&] { read_text_file(path); }, "cannot read " + path.string()));
  EXPECT_TRUE(refuses([&] { read_text_file(testing::TempDir()); }, "is a folder"));
}

TEST(Format, BytesTakeTheUnitThatFitsAfterRounding) {
  EXPECT_EQ(format_bytes(999), "999 bytes");
  EXPECT_EQ(format_bytes(1000), "1.0 kB");
  EXPECT_EQ(format_bytes(999'960), "1.0 MB");
  EXPECT_EQ(format_bytes(4'900'000'000), "4.9 GB");
  EXPECT_EQ(format_bytes(2'000'000'000'000'000), "2000.0 TB");
}

TEST(Workspace, MeasuresWhatItCarves) {
  alignas(128) std::byte memory[1024];
  for (std::byte* base : {static_cast<std::byte*>(nullptr), &memory[0]}) {
    const auto at = [&](int offset) -> void* { return base != nullptr ? base + offset : nullptr; };
    Workspace workspace(base);
    EXPECT_EQ(workspace.take<int32_t>(33), at(0));
    EXPECT_EQ(workspace.take<int32_t>(0), nullptr);
    const Matrix matrix = workspace.take_matrix(DType::bf16, 3, 65);
    EXPECT_EQ(matrix.data, at(256));
    EXPECT_EQ(matrix.stride, 128);
    EXPECT_EQ(workspace.used_bytes(), 1024);
  }
}

TEST(Workspace, SizesDoNotWrapAt32Bits) {
  Workspace workspace;
  workspace.take_matrix(DType::fp32, 65536, 34816);
  EXPECT_EQ(workspace.used_bytes(), 9'126'805'504);
}

TEST(Random, ScrambleIsSplitMix64) {
  EXPECT_EQ(scramble(0), 0xe220a8397b1dcdaf);
  EXPECT_EQ(scramble(0x9e3779b97f4a7c15), 0x6e789e6aa1b965f4);
}

TEST(Random, EachPartOfTheKeyGivesUniformIndependentDraws) {
  constexpr int count = 64'000;
  for (int part = 0; part < 3; ++part) {
    const auto draw = [&](uint32_t i) { return random_unit(part == 0 ? i : 1, part == 1 ? i : 1, part == 2 ? i : 1); };
    std::vector<int> pairs(64);
    for (uint32_t i = 0; i < count; ++i)
      ++pairs.at(static_cast<int>(draw(2 * i) * 8) * 8 + static_cast<int>(draw(2 * i + 1) * 8));
    double chi_squared = 0;
    for (const int seen : pairs) chi_squared += std::pow(seen - count / 64, 2) / (count / 64.0);
    EXPECT_LT(chi_squared, 120) << "part " << part;  // five deviations above the mean of 63
  }
}

TEST(Random, WeightsHaveTheAskedDeviation) {
  constexpr int count = 300 * 300;
  double sum = 0;
  double squares = 0;
  for (int i = 0; i < count; ++i) {
    const double weight = random_weight(5, i / 300, i % 300, 2);
    sum += weight;
    squares += weight * weight;
  }
  EXPECT_NEAR(sum / count, 0, 0.03);
  EXPECT_NEAR(std::sqrt(squares / count), 2, 0.015);
}

}  // namespace
}  // namespace tessera
