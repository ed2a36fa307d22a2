// The operations that work row by row, copies, and whole steps replayed as graphs.
#include <algorithm>
#include <cstring>
#include <utility>

#include "base/format.h"
#include "ops/harness.h"

namespace tessera::conformance {
namespace {

TEST_P(Ops, CopiesRunInOrderUpToAMarker) {
  constexpr int64_t bytes = 100'003;
  const Buffer staging = device()->allocate_staging(2 * bytes);
  for (int64_t i = 0; i < bytes; ++i) staging.get()[i] = static_cast<std::byte>(i % 251);
  std::byte* first = device().allocate(bytes);
  std::byte* second = device().allocate(bytes + 2);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first) % 128, 0);
  device()->upload(first, staging.get(), bytes);
  device()->copy(second + 1, first, bytes);
  device()->download(staging.get() + bytes, second + 1, bytes);
  device()->mark(Backend::num_markers - 1);
  device()->wait(Backend::num_markers - 1);
  EXPECT_EQ(std::memcmp(staging.get(), staging.get() + bytes, bytes), 0);
  EXPECT_TRUE(device().is_poison(second, 1) && device().is_poison(second + bytes + 1, 1));
}

TEST_P(Ops, CopyPagesTouchesOnlyItsTargets) {
  constexpr int num_caches = 3;
  constexpr int num_pages = 9;
  const std::vector<int32_t> pairs{8, 0, 2, 3, 2, 7, 5, 4};
  for (const int64_t page_bytes : {16, 4112, 70'000}) {
    const int64_t stride = num_pages * page_bytes + 128;
    std::vector<uint8_t> expected(num_caches * stride);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = i % 251;
    uint8_t* caches = device().array(expected);
    device()->copy_pages({caches, num_caches - 1, stride, page_bytes, device().array(pairs), 3});
    for (int cache = 0; cache < num_caches - 1; ++cache) {
      uint8_t* pages = &expected[cache * stride];
      for (int i = 0; i < 3; ++i) {
        std::copy_n(pages + pairs[2 * i] * page_bytes, page_bytes, pages + pairs[2 * i + 1] * page_bytes);
      }
    }
    ASSERT_TRUE(device().read(caches, num_caches * stride) == expected) << "pages of " << page_bytes << " bytes";
  }
}

TEST_P(Ops, PrepareResolvesPendingTokensAndPadding) {
  const Batch batch = device().batch({.slices = {{2, 62, {11, 12, 13}, {7, 3}},
                                                 {5, 0, {pending_token}, {9, 8, 4}},
                                                 {0, 0, {14}, {0}},
                                                 {1, 5, {pending_token, 15}, {6, 2}}},
                                      .samples = {{.slice = 3}, {.slice = 0}, {.slice = 1}},
                                      .padded_tokens = 9,
                                      .padded_slices = 6,
                                      .padded_samples = 4});
  device().write(batch.rows, {{90, 1}, {91, 63}, {92, 2}, {}, {}, {95, 130}});
  device()->prepare(batch);
  EXPECT_EQ(device().read(batch.tokens, 9), (std::vector{11, 12, 13, 95, 14, 91, 15, 0, 0}));
  EXPECT_EQ(device().read(batch.positions, 9), (std::vector{62, 63, 64, 130, 0, 63, 64, 0, 0}));
  EXPECT_EQ(device().read(batch.slots, 9),
            (std::vector{7 * 64 + 62, 7 * 64 + 63, 3 * 64, 4 * 64 + 2, 0, 6 * 64 + 63, 2 * 64, -1, -1}));
  EXPECT_EQ(device().read(batch.sampled_from, 4), (std::vector{6, 2, 3, 0}));
  std::vector<int32_t> positions;
  for (const Slice& slice : device().read(batch.slices, 6)) positions.push_back(slice.position);
  EXPECT_EQ(positions, (std::vector{62, 130, 0, 63, 0, 0}));
}

TEST_P(Ops, PrepareFollowsPageGroupsAndEarlierSamples) {
  const Batch batch = device().prepared({.slices = {{0, 63, {11, 12, 13}, {7, 3, 5, 1}}, {1, 2, {14}, {0, 9}}},
                                         .samples = {{.slice = 0, .back = 2}, {.slice = 0, .back = 1}, {.slice = 1}},
                                         .padded_tokens = 5,
                                         .padded_slices = 3,
                                         .num_page_groups = 2});
  EXPECT_EQ(device().read(batch.slots, 10),
            (std::vector{7 * 64 + 63, 5 * 64, 5 * 64 + 1, 2, -1, 3 * 64 + 63, 64, 64 + 1, 9 * 64 + 2, -1}));
  EXPECT_EQ(device().read(batch.token_slices, 5), (std::vector{0, 0, 0, 1, -1}));
  EXPECT_EQ(device().read(batch.sampled_from, 3), (std::vector{0, 1, 3}));
}

TEST_P(Ops, PrepareTakesManySlicesAndLongOnes) {
  Random random(1);
  StepSpec step{.padded_tokens = 2112, .padded_slices = 320};
  std::vector<RowState> rows(300);
  std::vector<int32_t> tokens, positions, slots, token_slices, sampled_from;
  for (int i = 0; i < 300; ++i) {
    SliceSpec slice{299 - i, random.below(200), random.permutation(i == 77 ? 1300 : 1 + i % 3), random.permutation(24)};
    for (int j = 0; j < std::ssize(slice.tokens); ++j) {
      tokens.push_back(slice.tokens[j]);
      positions.push_back(slice.position + j);
      token_slices.push_back(i);
      slots.push_back(slice.pages[positions.back() / 64] * 64 + positions.back() % 64);
    }
    if (i % 2 == 1) rows[slice.row] = {std::exchange(slice.tokens[0], pending_token), std::exchange(slice.position, 0)};
    sampled_from.push_back(static_cast<int32_t>(tokens.size()) - 1);
    step.samples.push_back({.slice = i});
    step.slices.push_back(slice);
  }
  const Batch batch = device().batch(step);
  device().write(batch.rows, rows);
  device()->prepare(batch);
  tokens.resize(batch.num_tokens, 0);
  positions.resize(batch.num_tokens, 0);
  slots.resize(batch.num_tokens, -1);
  token_slices.resize(batch.num_tokens, -1);
  EXPECT_EQ(device().read(batch.token_slices, batch.num_tokens), token_slices);
  EXPECT_EQ(device().read(batch.tokens, batch.num_tokens), tokens);
  EXPECT_EQ(device().read(batch.positions, batch.num_tokens), positions);
  EXPECT_EQ(device().read(batch.slots, batch.num_tokens), slots);
  EXPECT_EQ(device().read(batch.sampled_from, batch.num_samples), sampled_from);
}

TEST_P(Ops, EmbedReadsTokensAndPositions) {
  Random random(1);
  const std::vector<int32_t> tokens{0, 300, 17, 17, 63, 64, 255, 0};
  const std::vector<int32_t> positions{0, 1, 2, 66, 67, 68, 69, 0};
  const Batch batch =
      device().prepared({.slices = {{0, 0, {0, 300, 17}}, {1, 66, {17, 63, 64, 255}}}, .padded_tokens = 8});
  for (const int width : {8, 72, 576, 4104}) {
    const HostMatrix table = random_matrix(random, 301, width, 1, device().dtype());
    const HostMatrix position_table = random_matrix(random, 70, width, 1, device().dtype());
    Embed op{.table = device().weight(table), .batch = batch};
    for (const bool learned_positions : {false, true}) {
      if (learned_positions) op.position_table = device().weight(position_table);
      op.residual = device().matrix(DType::fp32, 8, width);
      device()->embed(op);
      HostMatrix expected{8, width};
      for (int t = 0; t < 8; ++t) {
        std::copy_n(table[tokens[t]], width, expected[t]);
        for (int i = 0; learned_positions && i < width; ++i) expected[t][i] += position_table[positions[t]][i];
      }
      ASSERT_TRUE(same_bits(device().read(op.residual), expected)) << "width " << width;
    }
  }
}

TEST_P(Ops, EmbedScalesTheTableButNotVirtualTokens) {
  Random random(1);
  constexpr int width = 72;
  const std::vector<int32_t> tokens{52, 50, 49, 0};
  const HostMatrix table = random_matrix(random, 50, width, 1, device().dtype());
  const HostMatrix position_table = random_matrix(random, 8, width, 1, device().dtype());
  const HostMatrix virtual_tokens = random_matrix(random, 3, width, 1, DType::fp32);
  const Embed op{.table = device().weight(table),
                 .position_table = device().weight(position_table),
                 .batch = device().prepared({.slices = {{0, 4, tokens}}}),
                 .residual = device().matrix(DType::fp32, 4, width),
                 .scale = 33.94f,
                 .virtual_tokens = device().matrix(DType::fp32, virtual_tokens)};
  device()->embed(op);
  const HostMatrix out = device().read(op.residual);
  for (int t = 0; t < 4; ++t) {
    for (int i = 0; i < width; ++i) {
      const double x = tokens[t] >= 50 ? virtual_tokens[tokens[t] - 50][i] : double{op.scale} * table[tokens[t]][i];
      const Expected expected{x + position_table[4 + t][i], roundoff(DType::fp32) * std::abs(x)};
      ASSERT_TRUE(matches(out[t][i], expected.rounded_to(DType::fp32), t, i));
    }
  }
}

TEST_P(Ops, RopeAnglesStayAccurateAtFarPositions) {
  for (const int size : {64, 128}) {
    device().configure({.heads = {4, 2, size}, .width = 512, .page_size = 64, .limits = {16, 4, 131072}});
    std::vector<float> frequencies(size / 2);
    for (int i = 0; i < size / 2; ++i) frequencies[i] = std::pow(500000.0, -2.0 * i / size);
    const std::vector positions{0, 1, 2, 4095, 4096, 131070, 131071, 0};
    const StepSpec step{.slices = {{0, 0, {1, 1, 1}}, {1, 4095, {1, 1}}, {2, 131070, {1, 1}}}, .padded_tokens = 8};
    const RopeAngles op{device().array(frequencies), device().prepared(step), device().matrix(DType::fp32, 8, size)};
    device()->rope_angles(op);
    const HostMatrix out = device().read(op.out);
    for (int t = 0; t < 8; ++t) {
      for (int i = 0; i < size; ++i) {
        const double angle = static_cast<float>(positions[t]) * frequencies[i % (size / 2)];
        ASSERT_TRUE(matches(out[t][i], {i < size / 2 ? std::cos(angle) : std::sin(angle), 0x1p-22}, t, i));
      }
    }
  }
}

struct NormCase {
  int num_rows = 7;
  int width = 0;
  NormKind kind = NormKind::rms;
  bool delta = true;
  bool bias = false;
  std::vector<int32_t> gather;
  bool delta_norm = false;
  bool second_delta = false;
  float carry = 0;
  CopySpec copy;
  bool delta_is_gathered = false;
};

// To first order in the errors of `x`.
std::vector<Expected> normalized(const std::vector<Expected>& x, NormKind kind, const std::vector<float>& gain,
                                 float epsilon) {
  const auto width = static_cast<int>(x.size());
  Expected mean;
  for (int i = 0; kind == NormKind::layer && i < width; ++i) {
    mean.value += x[i].value / width;
    mean.error += (sum_error(width) * std::abs(x[i].value) + x[i].error) / width;
  }
  double variance = epsilon, moved = 0;
  for (const Expected& one : x) {
    variance += (one.value - mean.value) * (one.value - mean.value) / width;
    moved += std::abs(one.value - mean.value) * one.error / width;
  }
  std::vector<Expected> result(width);
  for (int i = 0; i < width; ++i) {
    const double factor = gain[i] / std::sqrt(variance);
    const double scaled = (x[i].value - mean.value) * factor;
    result[i] = {scaled, (mean.error + x[i].error) * std::abs(factor) +
                             (sum_error(width) + moved / variance) * std::abs(scaled)};
  }
  return result;
}

// One delta is added exactly as fp32 does it. More terms may be added in any order.
std::vector<Expected> summed(const NormCase& c, const float* residual, const float* delta, const float* second,
                             const std::vector<float>& delta_gain, float delta_epsilon) {
  std::vector<Expected> sum(c.width);
  const bool is_exact = !c.delta_norm && !c.second_delta;
  for (int i = 0; i < c.width; ++i) sum[i].value = is_exact ? residual[i] + delta[i] : delta[i];
  if (c.delta_norm) sum = normalized(sum, NormKind::rms, delta_gain, delta_epsilon);
  for (int i = 0; !is_exact && i < c.width; ++i) {
    sum[i].error += 0x1p-23 * (std::abs(sum[i].value) + std::abs(residual[i]) + std::abs(second[i]));
    sum[i].value += double{residual[i]} + second[i];
  }
  return sum;
}

void check_norm(Device& device, const NormCase& c) {
  SCOPED_TRACE(
      format_text("{} rows of {}, layer norm {}, delta {}, its norm {}, second {}, bias {}, carry {}, {} gathered, {}",
                  c.num_rows, c.width, c.kind == NormKind::layer, c.delta, c.delta_norm, c.second_delta, c.bias,
                  c.carry, c.gather.size(), describe(c.copy)));
  constexpr float epsilon = 1e-5f;
  constexpr float delta_epsilon = 1e-2f;
  Random random(c.width);
  const DType dtype = device.activation_dtype();
  HostMatrix residual = random_matrix(random, c.num_rows, c.width, 1, DType::fp32);
  HostMatrix delta = random_matrix(random, c.num_rows, c.width, c.delta ? 2 : 0, dtype);
  const HostMatrix second = random_matrix(random, c.num_rows, c.width, c.second_delta ? 1 : 0, dtype);
  // Rows that test the epsilon, a mean far above the spread, a value past fp16's range, and nothing at all.
  for (int i = 0; c.num_rows > 4 && i < c.width; ++i) {
    residual[1][i] *= 1e-3f;
    residual[2][i] += 100;
    delta[1][i] = delta[4][i] = residual[4][i] = 0;
  }
  if (c.num_rows > 4) residual[3][c.width - 1] = 1e5f;
  const std::vector<float> gain = random.values(c.width, 1);
  const std::vector<float> delta_gain = random.values(c.width, 1);
  const std::vector<float> bias = random.values(c.width, c.bias ? 1 : 0);
  const bool gathered = !c.gather.empty();
  const int num_results = gathered ? static_cast<int>(c.gather.size()) : c.num_rows;
  const AddNorm op{.residual = device.matrix(DType::fp32, residual),
                   .delta = c.delta ? device.matrix(dtype, delta) : Matrix{},
                   .norm = {c.kind, device.array(gain), c.bias ? device.array(bias) : nullptr, epsilon},
                   .gather = gathered ? device.array(c.gather) : nullptr,
                   .out = device.matrix(dtype, num_results, c.width),
                   .quantized = device.quantized(c.copy, num_results, c.width),
                   .delta_norm = {.gain = c.delta_norm ? device.array(delta_gain) : nullptr, .epsilon = delta_epsilon},
                   .second_delta = c.second_delta ? device.matrix(dtype, second) : Matrix{},
                   .carry = c.carry,
                   .delta_is_gathered = c.delta_is_gathered};
  device->add_norm(op);

  const HostMatrix after = device.read(op.residual);
  ASSERT_TRUE(!gathered || same_bits(after, residual)) << "the residual changed";
  const Result result(device, op.out, op.quantized, num_results);
  for (int row = 0; row < num_results; ++row) {
    const int source = gathered ? c.gather[row] : row;
    const auto sum = summed(c, residual[source], delta[c.delta_is_gathered ? row : source], second[source], delta_gain,
                            delta_epsilon);
    const auto scaled = normalized(sum, c.kind, gain, epsilon);
    for (int i = 0; i < c.width; ++i) {
      const Expected expected{scaled[i].value + bias[i], scaled[i].error};
      ASSERT_TRUE(result.matches(expected, row, i));
      if (gathered) continue;
      const Expected out = expected.rounded_to(DType::fp32);
      const Expected carried = Expected{c.carry * out.value, c.carry * out.error}.rounded_to(DType::fp32);
      ASSERT_TRUE(matches(after[row][i], c.carry != 0 ? carried : sum[i], row, i)) << "in the residual";
    }
  }
  device.release();
}

TEST_P(Ops, AddNormTakesAnyWidth) {
  for (const int width : {8, 72, 576, 4096, 5000, 8192}) {
    for (const bool delta : {false, true}) {
      check_norm(device(), {.width = width, .delta = delta});
      check_norm(device(), {.width = width, .kind = NormKind::layer, .delta = delta, .bias = delta});
    }
  }
  for (const int num_rows : {1, 700}) check_norm(device(), {.num_rows = num_rows, .width = 136, .bias = true});
}

TEST_P(Ops, GatheredAddNormLeavesTheResidual) {
  for (const int width : {72, 576, 8192}) {
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      check_norm(device(), {.width = width, .kind = kind, .gather = {6, 2, 3, 0, 0}});
      check_norm(device(), {.num_rows = 2, .width = width, .kind = kind, .delta = false, .gather = {1, 0, 0, 0}});
    }
  }
}

TEST_P(Ops, AddNormNormalizesADeltaAndAddsASecond) {
  for (const int width : {72, 4104}) {
    check_norm(device(), {.width = width, .delta_norm = true});
    check_norm(device(), {.width = width, .kind = NormKind::layer, .bias = true, .second_delta = true});
    check_norm(device(), {.width = width, .gather = {6, 1, 6}, .delta_norm = true, .second_delta = true});
    check_norm(device(), {.width = width, .gather = {6, 1, 6}, .delta_norm = true, .delta_is_gathered = true});
  }
}

TEST_P(Ops, AddNormCarriesItsResultIntoTheResidual) {
  for (const int width : {72, 4104}) {
    check_norm(device(), {.width = width, .kind = NormKind::layer, .bias = true, .carry = 7.48f});
    check_norm(device(), {.width = width, .delta = false, .carry = 1, .copy = {InputCodes::int8}});
  }
}

TEST_P(Ops, AddNormMakesAQuantizedCopy) {
  for (const CopySpec& copy : every_copy(2)) {
    check_norm(device(), {.width = 72, .copy = copy});
    check_norm(device(), {.width = 4104, .kind = NormKind::layer, .bias = true, .gather = {3, 0}, .copy = copy});
    check_norm(device(), {.num_rows = 70, .width = 136, .copy = copy});
  }
}

// A model of one layer, with a cache and batches of its own, that generates from pending tokens.
class TinyModel {
 public:
  explicit TinyModel(Device& device) : device_(device) {}

  // The logits of each step. Two shapes of step take turns, each with other contents every time.
  std::vector<HostMatrix> generate(bool as_graphs) {
    const auto decode = [](int32_t row) { return SliceSpec{row, 0, {pending_token}, {2 * row + 1, 2 * row}}; };
    const auto prefill = [&](int32_t row, int count) {
      return SliceSpec{row, 0, random_.permutation(count), {2 * row + 1, 2 * row}};
    };
    // The first step of each shape has the most pages, which leaves room for the later ones.
    const std::vector<std::vector<SliceSpec>> steps{{prefill(0, 63), prefill(1, 5), prefill(2, 9)},
                                                    {decode(0), decode(1), decode(2)},
                                                    {decode(2), decode(0)},
                                                    {decode(0), prefill(3, 70)},
                                                    {decode(3), decode(1), decode(0)},
                                                    {decode(3)}};
    std::optional<Batch> batches[2];
    RowState* rows = device_.array(std::vector<RowState>(4));
    std::vector<HostMatrix> logits;
    for (const std::vector<SliceSpec>& slices : steps) {
      const bool single = std::ranges::all_of(slices, [](const SliceSpec& slice) { return slice.tokens.size() == 1; });
      StepSpec step{slices, {}, single ? num_samples : max_tokens, num_samples, num_samples, single};
      for (int i = 0; i < std::ssize(slices); ++i) step.samples.push_back({.slice = i, .temperature = 1, .seed = 5});
      std::optional<Batch>& batch = batches[single ? 1 : 0];
      if (!batch) batch = device_.batch(step);
      batch->rows = rows;
      device_.rewrite(*batch, step);
      if (as_graphs) {
        device_->run_graph({batch->num_tokens, num_samples, single}, [&] { forward(*batch, [] {}); });
      } else {
        forward(*batch, [&] { device_.synchronize(); });
      }
      device_->sample({logits_, *batch, sampled_});
      HostMatrix& step_logits = logits.emplace_back(device_.read(logits_));
      step_logits.num_rows = static_cast<int>(slices.size());
      step_logits.values.resize(slices.size() * vocabulary);
    }
    return logits;
  }

 private:
  static constexpr Heads heads{4, 2, 64};
  static constexpr int width = 256;
  static constexpr int vocabulary = 301;
  static constexpr int max_tokens = 80;
  static constexpr int num_samples = 4;

  void forward(const Batch& batch, const std::function<void()>& after_each) {
    const auto rows = [&](const Matrix& matrix) { return matrix.first_rows(batch.num_tokens); };
    const std::function<void()> operations[] = {
        [&] { device_->prepare(batch); },
        [&] { device_->embed({.table = table_, .batch = batch, .residual = rows(residual_)}); },
        [&] { device_->rope_angles({frequencies_, batch, rows(angles_)}); },
        [&] { device_->add_norm({.residual = rows(residual_), .norm = norm_, .out = rows(normed_)}); },
        [&] { device_->linear({.in = rows(normed_), .weight = to_qkv_, .out = rows(qkv_)}); },
        [&] { device_->rope_store({rows(qkv_), heads, rows(angles_), {}, {}, cache_, batch}); },
        [&] { device_->attention({rows(qkv_), heads, 0.125f, cache_, batch, rows(mixed_)}); },
        [&] { device_->linear({.in = rows(mixed_), .weight = to_delta_, .out = rows(normed_)}); },
        [&] { device_->add_norm({rows(residual_), rows(normed_), norm_, batch.sampled_from, last_}); },
        [&] { device_->linear({.in = last_, .weight = table_, .out = logits_}); }};
    for (const auto& operation : operations) {
      operation();
      after_each();
    }
  }

  Weight weight(int num_outputs) {
    return device_.weight(random_matrix(random_, num_outputs, width, 0.06f, device_.dtype()));
  }
  Matrix activations(int num_rows, int num_columns) {
    return device_.matrix(device_.activation_dtype(), num_rows, num_columns);
  }

  Device& device_;
  Random random_{1};
  Weight table_ = weight(vocabulary);
  Weight to_qkv_ = weight(2 * width);
  Weight to_delta_ = weight(width);
  Norm norm_{.gain = device_.array(random_.values(width, 1)), .epsilon = 1e-5f};
  const float* frequencies_ = device_.array(random_.values(heads.size / 2, 1));
  KvLayer cache_{device_.allocate(8 * kv_page_bytes(heads, 64, device_.dtype())), device_.dtype(), 8};
  Matrix residual_ = device_.matrix(DType::fp32, max_tokens, width);
  Matrix angles_ = device_.matrix(DType::fp32, max_tokens, heads.size);
  Matrix normed_ = activations(max_tokens, width);
  Matrix qkv_ = activations(max_tokens, 2 * width);
  Matrix mixed_ = activations(max_tokens, width);
  Matrix last_ = activations(num_samples, width);
  Matrix logits_ = device_.matrix(DType::fp32, num_samples, vocabulary);
  int32_t* sampled_ = device_.array(std::vector<int32_t>(num_samples));
};

TEST_P(Ops, ReplayedGraphsEqualOperationsRunOneByOne) {
  const std::vector<HostMatrix> expected = TinyModel(device()).generate(false);
  const std::vector<HostMatrix> actual = TinyModel(device()).generate(true);
  for (size_t step = 0; step < expected.size(); ++step) {
    ASSERT_TRUE(finite_rows(expected[step], expected[step].num_rows)) << "in step " << step;
    ASSERT_TRUE(same_bits(actual[step], expected[step])) << "in step " << step;
  }
}

}  // namespace
}  // namespace tessera::conformance
