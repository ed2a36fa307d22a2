// `sample`: each draw must lie where the float64 distribution puts it.
#include <algorithm>
#include <limits>

#include "base/format.h"
#include "ops/harness.h"

namespace tessera::conformance {
namespace {

// In probability: the room for fp32 exponentials and sums.
constexpr double tolerance = 2e-5;

using Logits = std::vector<float>;

struct Draw {
  const Logits* logits = nullptr;
  SampleRow options;
};

// Later slices have earlier rows, and samples are in another order again, so that no index can stand in for another.
// Returns each draw's token, having checked the rows.
std::vector<int32_t> run_draws(Device& device, const std::vector<Draw>& draws, std::vector<int32_t>& new_positions) {
  constexpr int num_padding = 2;
  const int count = static_cast<int>(draws.size());
  const int vocabulary = static_cast<int>(draws[0].logits->size());
  StepSpec step{.padded_slices = count + 1 + num_padding, .padded_samples = count + num_padding};
  for (int i = 0; i <= count; ++i) step.slices.push_back({count - i, 3 * i, std::vector<int32_t>(1 + i % 3)});
  const std::vector<int32_t> slice_of = Random(1).permutation(count + 1);  // the last is not sampled

  // The columns past the vocabulary would win, or spoil the row, if they were read.
  HostMatrix logits{count + num_padding, vocabulary + 3};
  std::ranges::fill(logits.values, 1e30f);
  for (int i = 0; i < count; ++i) {
    std::ranges::copy(*draws[i].logits, logits[i]);
    step.samples.push_back(draws[i].options);
    step.samples.back().slice = slice_of[i];
  }
  Sample op{.logits = device.matrix(DType::fp32, logits),
            .batch = device.prepared(step),
            .out = device.array(std::vector<int32_t>(count + num_padding + 1, -9))};
  op.logits.num_columns = vocabulary;
  std::vector<RowState> expected_rows(count + 2, {-5, -6});
  device.write(op.batch.rows, expected_rows);
  device->sample(op);

  std::vector<int32_t> tokens = device.read(op.out, count + num_padding + 1);
  EXPECT_EQ(tokens.back(), -9) << "written past the last sample";
  tokens.resize(count);
  for (int i = 0; i < count; ++i) {
    const SliceSpec& slice = step.slices[slice_of[i]];
    new_positions.push_back(slice.position + static_cast<int32_t>(slice.tokens.size()));
    expected_rows[slice.row] = {tokens[i] == non_finite_token ? 0 : tokens[i], new_positions.back()};
  }
  const std::vector<RowState> rows = device.read(op.batch.rows, count + 2);
  for (int row = 0; row < count + 2 && !testing::Test::HasFailure(); ++row) {
    EXPECT_EQ(rows[row].token, expected_rows[row].token) << "in row " << row;
    EXPECT_EQ(rows[row].position, expected_rows[row].position) << "in row " << row;
  }
  device.release();
  return tokens;
}

std::vector<int32_t> run_draws(Device& device, const std::vector<Draw>& draws) {
  std::vector<int32_t> new_positions;
  return run_draws(device, draws, new_positions);
}

// The tolerance blurs top_p's boundary, so a draw is held between the fewest and the most tokens that may be kept.
testing::AssertionResult is_fair(int32_t token, const Draw& draw, const Logits& descending, int32_t position) {
  const Logits& logits = *draw.logits;
  const SampleRow& options = draw.options;
  if (token < 0 || token >= std::ssize(logits)) return testing::AssertionFailure() << token << " is not a token";
  const auto weight = [&](float logit) { return std::exp((double{logit} - descending[0]) / options.temperature); };
  const bool limited = options.top_k > 0 && options.top_k < std::ssize(logits);
  const float lowest_of_top_k = limited ? descending[options.top_k - 1] : descending.back();
  std::vector<double> running;
  for (size_t i = 0; i < descending.size() && descending[i] >= lowest_of_top_k; ++i) {
    running.push_back((i > 0 ? running.back() : 0) + weight(descending[i]));
  }
  const auto lowest_kept = [&](double top_p) {
    if (options.top_p >= 1 || top_p >= 1) return lowest_of_top_k;
    return descending[std::ranges::lower_bound(running, top_p * running.back()) - running.begin()];
  };
  const float strict = lowest_kept(options.top_p - tolerance);
  const float loose = lowest_kept(options.top_p + tolerance);
  if (logits[token] < loose || weight(logits[token]) == 0) {
    return testing::AssertionFailure() << "token " << token << " with logit " << logits[token] << " cannot be drawn";
  }
  const auto mass_from = [&](float lowest) {
    return running[std::ranges::upper_bound(descending, lowest, std::greater{}) - descending.begin() - 1];
  };
  double least_before = 0;
  double most_through = weight(logits[token]);
  for (int id = 0; id < token; ++id) {
    if (logits[id] < loose) continue;
    const double one = weight(logits[id]);
    most_through += one;
    if (logits[id] >= strict) least_before += one;
  }
  const double from = least_before / mass_from(loose);
  const double to = most_through / mass_from(strict);
  const double unit = random_unit(options.seed, options.choice, position);
  if (from - tolerance <= unit && unit <= to + tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "token " << token << " covers " << from << " to " << to << ", not " << unit;
}

void check_draws(Device& device, const Logits& logits, const std::vector<SampleRow>& settings, int repeats) {
  std::vector<Draw> draws;
  for (SampleRow options : settings) {
    for (int i = 0; i < repeats; ++i) {
      options.seed = scramble(draws.size() + logits.size());
      options.choice = i % 3;
      draws.push_back({&logits, options});
    }
  }
  std::vector<int32_t> positions;
  const std::vector<int32_t> tokens = run_draws(device, draws, positions);
  Logits descending = logits;
  std::ranges::sort(descending, std::greater{});
  for (size_t i = 0; i < draws.size(); ++i) {
    const SampleRow& options = draws[i].options;
    ASSERT_TRUE(is_fair(tokens[i], draws[i], descending, positions[i]))
        << format_text("sample {}: vocabulary {}, temperature {}, top_k {}, top_p {}", i, logits.size(),
                       options.temperature, options.top_k, options.top_p);
  }
}

// Bell-shaped, so that a few tokens hold much of the probability and the tail is long.
Logits bell_logits(int vocabulary, float mean) {
  Random random(vocabulary);
  Logits logits(vocabulary, mean);
  for (float& logit : logits) {
    for (int i = 0; i < 4; ++i) logit += random.value(1.5f, DType::fp32);
  }
  return logits;
}

std::vector<SampleRow> usual_settings() {
  return {{.temperature = 1},
          {.temperature = 0.6f, .top_k = 1},
          {.temperature = 1.5f, .top_k = 3},
          {.temperature = 2, .top_k = 50},
          {.temperature = 1, .top_k = 3000},
          {.temperature = 1, .top_k = std::numeric_limits<int32_t>::max()},
          {.temperature = 0.7f, .top_p = 0.9f},
          {.temperature = 1, .top_p = 0.3f},
          {.temperature = 3, .top_p = 0.999f},
          {.temperature = 1, .top_p = 1e-9f},
          {.temperature = 0.8f, .top_k = 40, .top_p = 0.8f},
          {.temperature = 4, .top_k = 4, .top_p = 0.5f}};
}

TEST_P(Ops, GreedySamplingTakesTheLowestOfTiedIds) {
  for (const int vocabulary : {5, 1001, 50257}) {
    const int last = vocabulary - 1;
    std::vector<Logits> rows(5, bell_logits(vocabulary, -40));
    rows[0][0] = -1;
    rows[1][last] = -1;
    rows[2][last] = rows[2][last - 1] = rows[2][last / 2] = 7;
    rows[3][1] = -0.f;
    rows[3][last] = 0.f;
    std::ranges::fill(rows[4], std::numeric_limits<float>::lowest());
    std::vector<Draw> draws(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) draws[i] = {&rows[i], {.top_k = 3, .top_p = 0.5f, .seed = i}};
    EXPECT_EQ(run_draws(device(), draws), (std::vector{0, last, last / 2, 1, 0}));
  }
}

TEST_P(Ops, SamplingFollowsTheDistribution) {
  for (const int vocabulary : {5, 64, 1001}) check_draws(device(), bell_logits(vocabulary, 0), usual_settings(), 24);
  check_draws(device(), bell_logits(4099, -100), usual_settings(), 8);
}

TEST_P(Ops, SamplingTakesRealVocabularies) {
  check_draws(device(), bell_logits(50257, 10), usual_settings(), 2);
  check_draws(device(), bell_logits(151936, 0), usual_settings(), 1);
}

TEST_P(Ops, SamplingKeepsAllTiesAtABoundary) {
  Logits steps = bell_logits(3001, 0);
  for (float& logit : steps) logit = std::round(logit / 2);
  check_draws(device(), steps, usual_settings(), 8);
  check_draws(device(), Logits(5000, 2.5f), usual_settings(), 4);
  check_draws(device(), {-0.f, -3, 0.f, -0.f, 0.f, -1}, usual_settings(), 8);
}

TEST_P(Ops, SamplingTakesExtremeTemperaturesAndLogits) {
  std::vector<SampleRow> settings;
  for (const float temperature : {1e-40f, 1e-30f, 1e-4f, 1e4f, 1e30f}) {
    settings.push_back({.temperature = temperature});
    settings.push_back({.temperature = temperature, .top_k = 5});
    settings.push_back({.temperature = temperature, .top_k = 20, .top_p = 0.42f});
  }
  Logits logits = bell_logits(1001, 0);
  check_draws(device(), logits, settings, 6);
  logits[3] = -3e38f;
  logits[500] = logits[900] = 3e38f;
  check_draws(device(), logits, usual_settings(), 4);
}

TEST_P(Ops, SamplingReportsNonFiniteLogitsInTheirRowAlone) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (const int vocabulary : {5, 4099}) {
    Logits healthy = bell_logits(vocabulary, 0);
    healthy[2] = 1000;
    std::vector<Logits> spoiled;
    for (const float bad : {std::numeric_limits<float>::quiet_NaN(), infinity, -infinity}) {
      for (const int id : {0, vocabulary / 2, vocabulary - 1}) spoiled.emplace_back(healthy)[id] = bad;
    }
    std::vector<Draw> draws;
    std::vector<int32_t> expected;
    for (const Logits& logits : spoiled) {
      for (const SampleRow& options :
           {SampleRow{}, {.temperature = 1}, {.temperature = 1, .top_k = 2, .top_p = 0.5f}}) {
        draws.insert(draws.end(), {{&logits, options}, {&healthy, options}});
        expected.insert(expected.end(), {non_finite_token, 2});
      }
    }
    EXPECT_EQ(run_draws(device(), draws), expected);
  }
}

}  // namespace
}  // namespace tessera::conformance
