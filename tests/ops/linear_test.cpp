// `linear`, and the ways in which a weight gets its values.
#include <algorithm>
#include <limits>

#include "base/format.h"
#include "ops/linear_check.h"

namespace tessera::conformance {
namespace {

constexpr Quantization fp8{Codes::fp8, InputCodes::fp8};
constexpr Quantization fp8_blocks{Codes::fp8, InputCodes::fp8, false, 128};
constexpr Quantization int8{Codes::int8, InputCodes::int8};
constexpr Quantization w8a16{Codes::int8, InputCodes::none};
constexpr Quantization w4a16{Codes::int4, InputCodes::none, true, 128};
constexpr Quantization w4a8{Codes::int4, InputCodes::fp8, true, 128};

// One for each of the kernels that a back end is likely to have.
constexpr Quantization quantized_kinds[] = {fp8, fp8_blocks, int8, w8a16, w4a16, w4a8};
constexpr Quantization all_kinds[] = {{}, fp8, fp8_blocks, int8, w8a16, w4a16, w4a8};

// The GPU has a kernel for each height of tile. The CPU has few, and a dozen paths and types to get through.
std::vector<int> tile_rows(const Device& device) {
  return device.is_gpu() ? std::vector{1, 16, 17, 33, 100, 129, 300} : std::vector{1, 6, 19, 35};
}

std::vector<int> ragged_rows() { return {1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 128, 129, 200, 256, 257, 700, 2100}; }

// One from each range that is likely to have a kernel of its own.
std::vector<int> few_rows() { return {1, 9, 33, 100, 300}; }

TEST_P(Ops, LinearTakesAnyNumberOfRows) {
  check_packed(device(), {.num_outputs = 136, .num_inputs = 72}, ragged_rows());
}

TEST_P(Ops, LinearTakesTheSmallestShape) { check_packed(device(), {.num_outputs = 8, .num_inputs = 8}, few_rows()); }

TEST_P(Ops, LinearSpansManyBlocksOfInputsAndOutputs) {
  check_packed(device(), {.num_outputs = 328, .num_inputs = 584, .bias = true, .block = 5}, ragged_rows());
  check_packed(device(), {.num_outputs = 72, .num_inputs = 4104, .bias = true, .block = 3}, few_rows());
}

TEST_P(Ops, LinearWritesAnyNumberOfLogits) {
  for (const int num_outputs : {5, 1001}) {
    check_packed(device(), {.num_outputs = num_outputs, .num_inputs = 72, .fp32_out = true}, few_rows());
  }
  check_packed(device(), {.num_outputs = 131, .num_inputs = 1096, .bias = true, .fp32_out = true, .block = 2},
               few_rows());
}

TEST_P(Ops, LinearAppliesEachActivation) {
  for (const Activation activation : {Activation::silu, Activation::gelu_tanh, Activation::gelu_erf}) {
    // The wide inputs reach the tails, where a careless exponential overflows.
    for (const float deviation : {2.f, 60.f}) {
      check_packed(
          device(),
          {.num_outputs = 136, .num_inputs = 72, .bias = true, .activation = activation, .deviation = deviation},
          few_rows());
    }
  }
}

TEST_P(Ops, LinearGatesAnyNumberOfRows) {
  const LinearCase gated{
      .num_outputs = 2 * 200, .num_inputs = 136, .activation = Activation::silu, .gated = true, .block = 3};
  check_packed(device(), gated, ragged_rows());
}

TEST_P(Ops, LinearGatesWithBiasAndEachActivation) {
  for (const Activation activation :
       {Activation::none, Activation::silu, Activation::gelu_tanh, Activation::gelu_erf}) {
    check_packed(device(),
                 {.num_outputs = 2 * 72, .num_inputs = 72, .bias = true, .activation = activation, .gated = true},
                 few_rows());
  }
}

TEST_P(CpuOps, LinearTakesOddShapes) {
  check_packed(device(), {.num_outputs = 37, .num_inputs = 13, .bias = true}, few_rows());
  check_packed(device(), {.num_outputs = 2 * 19, .num_inputs = 1, .activation = Activation::silu, .gated = true},
               few_rows());
}

// A tied head is the table too. Each token's row comes back exactly as `linear` multiplies by it.
TEST_P(CpuOps, EmbeddingReadsARoundedOrOddTable) {
  constexpr int num_tokens = 37;
  for (const Quantization& how : {Quantization{}, cpu_head_quantization}) {
    for (const int width : {1, 13, 329}) {
      Random random(width);
      const HostMatrix values = random_matrix(random, num_tokens, width, 1, DType::fp32);
      const Embed op{
          .table = weight_for(device(), {.num_outputs = num_tokens, .num_inputs = width, .quantization = how}),
          .batch = device().prepared({.slices = {{.tokens = {0, 17, 31, 32, 36}}}}),
          .residual = device().matrix(DType::fp32, 5, width),
          .scale = 2};
      device()->pack_rows(op.table, 0, {values[0], DType::fp32, num_tokens, width});
      device()->embed(op);
      HostMatrix expected{5, width, {}};
      for (const int token : device().read(op.batch.tokens, 5)) {
        for (const float value : stored_row(device(), op.table, std::vector(values[token], values[token] + width))) {
          expected.values.push_back(2 * value);
        }
      }
      EXPECT_TRUE(same_bits(device().read(op.residual), expected)) << "at a width of " << width;
    }
  }
}

// Packs from an odd address with loose strides, in pieces that come out of order and straddle the gates' end.
void check_packing(Device& device, DType source_dtype, bool transposed, bool gated, const Quantization& how = {}) {
  if (is_refused(device, how)) return;
  SCOPED_TRACE(format_text("from {}, transposed {}", name_of(source_dtype), transposed));
  constexpr int num_outputs = 208;
  constexpr int num_inputs = 136;
  Random random(1);
  HostMatrix values = random_matrix(random, num_outputs, num_inputs, 0.1f, source_dtype);
  // Rows with no range, and with ranges to one side of 0.
  for (int i = 0; i < num_inputs; ++i) {
    values[3][i] = 0;
    values[4][i] = std::abs(values[4][i]);
    values[5][i] = -std::abs(values[5][i]);
  }
  const int64_t row_stride = transposed ? 1 : num_inputs + 3;
  const int64_t column_stride = transposed ? num_outputs + 5 : 1;
  std::vector<std::byte> source(1 + (num_outputs + 5) * (num_inputs + 3) * size_of(source_dtype));
  const auto at = [&](int row, int column) {
    return &source[1 + (row * row_stride + column * column_stride) * size_of(source_dtype)];
  };
  for (int row = 0; row < num_outputs; ++row) {
    for (int i = 0; i < num_inputs; ++i) convert(&values[row][i], DType::fp32, at(row, i), source_dtype, 1);
  }
  const LinearCase c{.num_rows = 3,
                     .num_outputs = num_outputs,
                     .num_inputs = num_inputs,
                     .activation = gated ? Activation::silu : Activation::none,
                     .gated = gated,
                     .quantization = how};
  const Weight weight = weight_for(device, c);
  for (const auto& [first, end] : {std::pair{131, 208}, {0, 1}, {38, 131}, {1, 38}}) {
    device->pack_rows(weight, first, {at(first, 0), source_dtype, end - first, row_stride, column_stride});
  }
  std::ranges::fill(source, std::byte{0xff});
  check_linear(device, c, weight,
               [&](int row) { return stored_row(device, weight, std::vector(values[row], values[row] + num_inputs)); });
}

TEST_P(Ops, WeightsPackInPiecesFromAnyLayoutAndType) {
  for (const DType source_dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    for (const bool transposed : {false, true}) {
      for (const bool gated : {false, true}) check_packing(device(), source_dtype, transposed, gated);
    }
  }
}

TEST_P(Ops, RandomizedWeightsFollowTheirFormula) {
  check_randomized(device(), {.num_outputs = 1001, .num_inputs = 72, .fp32_out = true}, {3});
  check_randomized(device(), {.num_outputs = 2 * 72, .num_inputs = 136, .activation = Activation::silu, .gated = true},
                   {3});
}

TEST_P(Ops, LinearAddsAnAddendBeforeItsActivation) {
  for (const Quantization& how : all_kinds) {
    for (const bool gated : {false, true}) {
      check_packed(device(),
                   {.num_outputs = 2 * 72,
                    .num_inputs = 136,
                    .bias = !gated,
                    .activation = Activation::silu,
                    .gated = gated,
                    .block = 2,
                    .quantization = how,
                    .addend = true},
                   tile_rows(device()));
    }
  }
}

TEST_P(Ops, LinearCapsLogits) {
  for (const float deviation : {0.01f, 10.f, 1000.f}) {
    check_packed(device(),
                 {.num_outputs = 131, .num_inputs = 72, .fp32_out = true, .deviation = deviation, .soft_cap = 30},
                 tile_rows(device()));
  }
}

// Every group size leaves a short last group, and the inputs pass the CPU's block of depth.
void check_mode(Device& device, Quantization how, const std::vector<int>& group_sizes, bool zero_points) {
  LinearCase c{.num_outputs = 136, .num_inputs = 328, .block = 7, .quantization = how};
  check_packed(device, c, device.is_gpu() ? ragged_rows() : std::vector{2, 3, 4, 5, 6, 7, 8, 9, 150});
  check_packed(device, {.num_outputs = 8, .num_inputs = 8, .quantization = how}, {1, 33});
  for (const int group_size : group_sizes) {
    c = {.num_outputs = 72, .num_inputs = 1032, .bias = true, .block = 3, .quantization = how};
    c.quantization.group_size = group_size;
    for (const bool is_second : {false, true}) {
      c.quantization.zero_points = zero_points && is_second;
      c.fixed_input_scale = is_second;
      check_packed(device, c, tile_rows(device));
    }
  }
  c = {.num_outputs = 2 * 200,
       .num_inputs = 136,
       .bias = true,
       .activation = Activation::silu,
       .gated = true,
       .block = 3,
       .quantization = how};
  check_packed(device, c, tile_rows(device));
  c = {.num_outputs = 37, .num_inputs = 4104, .fp32_out = true, .quantization = how};
  check_packed(device, c, {1, 5});
}

TEST_P(Ops, LinearTakesMoreRowsThanTheCpuRoundsAtOnce) {
  for (const Quantization& how : {Quantization{}, int8, w4a16}) {
    check_packed(device(), {.num_outputs = 8, .num_inputs = 4104, .quantization = how}, {700});
  }
}

TEST_P(Ops, QuantizedLinearRunsFp8) { check_mode(device(), fp8, {0}, false); }
TEST_P(Ops, QuantizedLinearRunsFp8Blocks) { check_mode(device(), fp8_blocks, {128, 256}, false); }
TEST_P(Ops, QuantizedLinearRunsInt8) { check_mode(device(), int8, {0}, false); }
TEST_P(Ops, QuantizedLinearRunsW8A16) { check_mode(device(), w8a16, {0, 32, 64, 96, 128, 256}, true); }
TEST_P(Ops, QuantizedLinearRunsW4A16) { check_mode(device(), w4a16, {0, 32, 64, 96, 128, 256}, true); }
TEST_P(Ops, QuantizedLinearRunsW4A8) { check_mode(device(), w4a8, {0, 128, 256}, true); }

TEST_P(Ops, QuantizedLinearRunsOrRefusesW4A8InSmallGroups) {
  for (const int group_size : {32, 64, 192}) {
    const LinearCase c{
        .num_outputs = 72, .num_inputs = 328, .quantization = {Codes::int4, InputCodes::fp8, true, group_size}};
    if (device().is_gpu() && device()->input_codes(c.quantization) == InputCodes::fp8) {
      EXPECT_THROW(weight_for(device(), c), Error);
    } else {
      check_packed(device(), c, {3});
    }
  }
}

TEST_P(CpuOps, QuantizedLinearTakesOddShapes) {
  for (const Quantization& how : quantized_kinds) {
    check_packed(device(), {.num_outputs = 37, .num_inputs = 13, .bias = true, .quantization = how}, {1, 13});
  }
}

TEST_P(CpuOps, QuantizedLinearRefusesWhatNoModeDescribes) {
  for (const Quantization& how : {Quantization{Codes::int4, InputCodes::none, false, 16},
                                  {Codes::int4, InputCodes::int8},
                                  {Codes::int8, InputCodes::int8, false, 128},
                                  {Codes::int8, InputCodes::int8, true},
                                  {Codes::fp8, InputCodes::fp8, true}}) {
    EXPECT_THROW(weight_for(device(), {.num_outputs = 8, .num_inputs = 256, .quantization = how}), Error);
  }
}

// No integer code stands for these, so they could vanish on the way to the logits, where they are reported.
TEST_P(CpuOps, RoundedInputsKeepANanOrAnInfinity) {
  HostMatrix in{3, 72};
  in[1][40] = std::numeric_limits<float>::quiet_NaN();
  in[2][71] = -std::numeric_limits<float>::infinity();
  const Linear first{.in = device().matrix(DType::fp32, in),
                     .weight = weight_for(device(), {.num_outputs = 40, .num_inputs = 72, .quantization = w4a16}),
                     .out = device().matrix(DType::fp32, 3, 40),
                     .quantized = device().quantized({InputCodes::int8}, 3, 40)};
  const Linear second{.weight = weight_for(device(), {.num_outputs = 1, .num_inputs = 40, .quantization = int8}),
                      .out = device().matrix(DType::fp32, 3, 1),
                      .quantized_in = first.quantized};
  for (const Linear& op : {first, second}) {
    device()->randomize(op.weight, 1, 1);
    device()->linear(op);
  }
  const HostMatrix out = device().read(second.out);
  EXPECT_EQ(out[0][0], 0);
  EXPECT_FALSE(std::isfinite(out[1][0]));
  EXPECT_FALSE(std::isfinite(out[2][0]));
}

TEST_P(Ops, RoundedWeightsKeepANanOrAnInfinity) {
  HostMatrix values{8, 128}, in{2, 128};
  std::ranges::fill(in.values, 1.f);
  values[1][40] = std::numeric_limits<float>::infinity();
  values[2][71] = -std::numeric_limits<float>::infinity();
  values[3][5] = std::numeric_limits<float>::quiet_NaN();
  for (const Quantization& how : quantized_kinds) {
    if (is_refused(device(), how)) return;
    Linear op{.in = device().matrix(device().activation_dtype(), in),
              .weight = weight_for(device(), {.num_outputs = 8, .num_inputs = 128, .quantization = how}),
              .out = device().matrix(DType::fp32, 2, 8)};
    if (how.input != InputCodes::none) {
      const DType codes = how.input == InputCodes::fp8 ? DType::fp8 : DType::int8;
      op.quantized_in = {.codes = device().matrix(codes, in), .fixed_scale = 1};
    }
    device()->pack_rows(op.weight, 0, {values[0], DType::fp32, 8, 128});
    device()->linear(op);
    const HostMatrix out = device().read(op.out);
    EXPECT_EQ(out[1][0], 0);
    for (const int output : {1, 2, 3}) EXPECT_FALSE(std::isfinite(out[1][output])) << "output " << output;
  }
}

// Random codes are seldom small enough to be subnormal.
TEST_P(Ops, QuantizedLinearReadsEveryFp8Code) {
  if (is_refused(device(), fp8)) return;
  constexpr int count = 254;  // all but the NaNs
  std::vector<uint8_t> codes(count * 8);
  HostMatrix in{count, 8};
  for (int i = 0; i < count; ++i) {
    codes[i * 8 + 3] = i < 127 ? i : i + 1;
    in[i][3] = decode_fp8(codes[i * 8 + 3]);
  }
  const Linear op{.in = device().matrix(device().activation_dtype(), in),
                  .weight = weight_for(device(), {.num_outputs = count, .num_inputs = 8, .quantization = fp8}),
                  .out = device().matrix(DType::fp32, count, count),
                  .quantized_in = {.codes = device().matrix(DType::fp8, in), .fixed_scale = 1}};
  device()->pack_codes(op.weight, 0, {codes.data(), std::vector(count, 1.f).data(), nullptr, count});
  device()->linear(op);
  const HostMatrix out = device().read(op.out);
  for (int row = 0; row < count; ++row) {
    for (int i = 0; i < count; ++i) ASSERT_TRUE(matches(out[row][i], {double{in[row][3]} * in[i][3]}, row, i));
  }
}

// Instructions that add pairs of products in 16 bits saturate on these.
TEST_P(Ops, QuantizedLinearSumsTheLargestCodes) {
  constexpr int depth = 1056;
  for (const Quantization& how : {int8, w8a16, Quantization{Codes::int4}}) {
    if (is_refused(device(), how)) continue;
    const bool takes_codes = how.input == InputCodes::int8;
    const float factors[] = {takes_codes ? -128.f : -127.f, 127};
    const int numbers[] = {how.codes == Codes::int4 ? -8 : -128, how.codes == Codes::int4 ? 7 : 127};
    std::vector<uint8_t> codes(8 * depth);
    for (int i = 0; i < 8 * depth; ++i) codes[i] = numbers[i / depth % 2] + (how.codes == Codes::int4 ? 8 : 0);
    HostMatrix in{2, depth};
    for (int i = 0; i < 2 * depth; ++i) in.values[i] = factors[i / depth];
    const Linear op{.in = device().matrix(device().activation_dtype(), in),
                    .weight = weight_for(device(), {.num_outputs = 8, .num_inputs = depth, .quantization = how}),
                    .out = device().matrix(DType::fp32, 2, 8),
                    .quantized_in = {.codes = device().matrix(DType::int8, in), .fixed_scale = 1}};
    device()->pack_codes(op.weight, 0, {codes.data(), std::vector(8, 1.f).data(), nullptr, 8});
    device()->linear(op);
    const HostMatrix out = device().read(op.out);
    for (int i = 0; i < 16; ++i) {
      const double sum = double{factors[i / 8]} * numbers[i % 2] * depth;
      ASSERT_TRUE(matches(out.values[i], {sum, sum_error(depth) * std::abs(sum)}, i / 8, i % 8));
    }
  }
}

TEST_P(Ops, QuantizedWeightsRoundPlainAndRandomRows) {
  std::vector<Quantization> kinds(std::begin(quantized_kinds), std::end(quantized_kinds));
  kinds.insert(kinds.end(), {{Codes::int8, InputCodes::none, true, 64}, {Codes::int4, InputCodes::none, false, 32}});
  for (const Quantization& how : kinds) {
    check_packing(device(), DType::bf16, false, true, how);
    check_packing(device(), DType::fp32, true, false, how);
    check_randomized(device(), {.num_outputs = 72, .num_inputs = 136, .quantization = how, .expert_shares = {1, 1}},
                     {4});
  }
}

TEST_P(Ops, LinearMakesAQuantizedCopy) {
  for (const CopySpec& copy : every_copy(1.5f)) {
    const Quantization how = copy.codes == InputCodes::fp8 ? fp8 : int8;
    check_packed(device(), {.num_outputs = 136, .num_inputs = 72, .bias = true, .copy = copy}, tile_rows(device()));
    check_packed(device(),
                 {.num_outputs = 2 * 200,
                  .num_inputs = 136,
                  .activation = Activation::silu,
                  .gated = true,
                  .block = 2,
                  .quantization = how,
                  .copy = copy},
                 tile_rows(device()));
  }
  check_packed(device(), {.num_outputs = 18440, .num_inputs = 8, .copy = {InputCodes::int8}}, {2});
}

TEST_P(Ops, LinearReadsItsInputsInAnOrder) {
  for (const Quantization& how : all_kinds) {
    check_packed(device(),
                 {.num_outputs = 72, .num_inputs = 1032, .block = 3, .quantization = how, .input_order = true},
                 tile_rows(device()));
  }
}

TEST_P(Ops, LinearGivesEachExpertItsOwnRows) {
  const std::vector<int> uneven{0, 1, 30, 0, 0, 4, 9, 0};
  std::vector<int> many(128);
  for (int i = 0; i < 128; ++i) many[i] = i * i % 5;
  for (const Quantization& how : all_kinds) {
    LinearCase c{.num_outputs = 72, .num_inputs = 136, .block = 3, .quantization = how, .expert_shares = uneven};
    check_packed(device(), c, device().is_gpu() ? std::vector{1, 2, 16, 60, 250, 900, 2100} : std::vector{1, 130});
    c.num_outputs = 2 * 72;
    c.gated = true;
    c.activation = Activation::silu;
    c.copy = {how.input, how.group_size == 0 ? 0 : 0.01f};
    check_packed(device(), c, tile_rows(device()));
    check_packed(device(), {.num_outputs = 16, .num_inputs = 40, .quantization = how, .expert_shares = many}, {8, 100});
  }
}

// More rows than the CPU rounds at a time, with an expert on both sides of the cut.
TEST_P(CpuOps, LinearTakesManyRows) {
  for (const Quantization& how : {Quantization{}, int8, w4a16}) {
    check_packed(device(), {.num_outputs = 8, .num_inputs = 776, .quantization = how, .expert_shares = {2, 1}}, {2600});
  }
}

TEST_P(GpuOps, LargeLinearProjectsQkv) {
  check_randomized(device(), {.num_outputs = 6144, .num_inputs = 4096, .block = 64}, {1, 16, 64, 128, 256, 700});
}

TEST_P(GpuOps, LargeLinearProjectsDown) {
  check_randomized(device(), {.num_outputs = 4096, .num_inputs = 14336, .block = 64}, {1, 32, 128, 257});
}

TEST_P(GpuOps, LargeLinearGates) {
  check_randomized(
      device(), {.num_outputs = 28672, .num_inputs = 4096, .activation = Activation::silu, .gated = true, .block = 64},
      {1, 64, 300});
}

TEST_P(GpuOps, LargeLinearMakesLogits) {
  check_randomized(device(), {.num_outputs = 50257, .num_inputs = 768, .fp32_out = true, .block = 64}, {1, 33, 200});
}

// 17 x 25 tiles of 128 x 256: more than three for each of an H100's 132 multiprocessors.
TEST_P(GpuOps, LargeLinearGivesEachBlockSeveralTiles) {
  check_randomized(device(), {.num_outputs = 6152, .num_inputs = 328, .bias = true, .block = 16}, {2100});
}

void check_large(Device& device, const Quantization& how) {
  check_randomized(device, {.num_outputs = 6144, .num_inputs = 4096, .block = 64, .quantization = how},
                   {1, 32, 64, 128, 256, 700});
  check_randomized(device, {.num_outputs = 4096, .num_inputs = 14336, .block = 64, .quantization = how}, {1, 40, 129});
  check_randomized(device,
                   {.num_outputs = 28672,
                    .num_inputs = 4096,
                    .activation = Activation::silu,
                    .gated = true,
                    .block = 64,
                    .quantization = how,
                    .copy = {how.input}},
                   {16, 200});
  check_packed(device,
               {.num_outputs = 6152,
                .num_inputs = 328,
                .bias = true,
                .block = 32,
                .quantization = how,
                .fixed_input_scale = true,
                .copy = {how.input, 0.01f}},
               {1100});
}

TEST_P(GpuOps, LargeQuantizedLinearRunsFp8) { check_large(device(), fp8); }
TEST_P(GpuOps, LargeQuantizedLinearRunsFp8Blocks) { check_large(device(), fp8_blocks); }
TEST_P(GpuOps, LargeQuantizedLinearRunsInt8) { check_large(device(), int8); }
TEST_P(GpuOps, LargeQuantizedLinearRunsW8A16) { check_large(device(), w8a16); }
TEST_P(GpuOps, LargeQuantizedLinearRunsW4A16) { check_large(device(), w4a16); }
TEST_P(GpuOps, LargeQuantizedLinearRunsW4A8) { check_large(device(), w4a8); }

// More codes than go to the device in one piece, in a depth that no group of 128 divides.
TEST_P(GpuOps, LargeQuantizedWeightsPackFromCodes) {
  check_packed(device(), {.num_outputs = 2560, .num_inputs = 10944, .block = 16, .quantization = w4a16}, {3});
}

TEST_P(GpuOps, LargeLinearRunsExperts) {
  for (const Quantization& how : all_kinds) {
    check_randomized(device(),
                     {.num_outputs = 1536,
                      .num_inputs = 1024,
                      .activation = Activation::silu,
                      .gated = true,
                      .block = 48,
                      .quantization = how,
                      .expert_shares = {3, 0, 1, 20, 7, 7, 0, 12}},
                     {8, 300, 2100});
  }
}

}  // namespace
}  // namespace tessera::conformance
