// Sampling. Each draw must lie where the float64 distribution puts it, and many must pass a chi-squared test.
#include <algorithm>
#include <limits>
#include <numeric>

#include "base/format.h"
#include "ops/sample_support.h"

namespace tessera::conformance {
namespace {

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
  EXPECT_LE(count + 1 + num_padding, device.workload().limits.max_slices);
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
    new_positions.push_back(slice.position + static_cast<int32_t>(slice.tokens.size()) - draws[i].options.back);
    if (draws[i].options.back > 0) continue;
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

// The tolerance blurs the boundaries, so a draw is held between the fewest and the most tokens that may be kept.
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
  const auto lowest_likely = [&](double min_p) {
    return *std::prev(std::ranges::partition_point(descending, [&](float logit) { return weight(logit) >= min_p; }));
  };
  const float strict =
      std::max(lowest_kept(options.top_p - tolerance), lowest_likely(std::min(options.min_p * (1 + tolerance), 1.0)));
  const float loose = std::max(lowest_kept(options.top_p + tolerance), lowest_likely(options.min_p * (1 - tolerance)));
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
        << format_text("sample {}: vocabulary {}, temperature {}, top_k {}, top_p {}, min_p {}", i, logits.size(),
                       options.temperature, options.top_k, options.top_p, options.min_p);
  }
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
          {.temperature = 4, .top_k = 4, .top_p = 0.5f},
          {.temperature = 1, .top_k = 700, .top_p = 0.99f, .back = 1},
          {.temperature = 1.3f, .min_p = 0.05f},
          {.temperature = 1, .min_p = 1},
          {.temperature = 2, .top_k = 30, .top_p = 0.9f, .min_p = 0.3f}};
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
  for (const int vocabulary : {5, 64, 1001}) check_draws(device(), bell_logits(vocabulary, 0), usual_settings(), 18);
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

TEST_P(Ops, SamplingNeverDrawsABannedToken) {
  std::vector<SampleRow> settings = usual_settings();
  settings.insert(settings.end(), {{.temperature = 1e-6f}, {.temperature = max_temperature, .top_k = 900}});
  for (const int one_in : {2, 300, 4099}) {
    Logits logits = bell_logits(4099, -5);
    for (int id = 0; id < 4099; ++id) logits[id] = id % one_in == 1 ? logits[id] : banned_logit;
    check_draws(device(), logits, settings, 4);
  }
  const Logits all_banned(70, banned_logit);
  const int32_t token = run_draws(device(), {{&all_banned, {.temperature = 1, .top_k = 5, .top_p = 0.5f}}})[0];
  EXPECT_TRUE(token >= 0 && token < 70) << token;
}

// More large logits than a GPU's shortlist holds, all in the shares of a few of its threads.
TEST_P(Ops, SamplingTakesLargeLogitsThatRecurAtAStride) {
  Logits logits = bell_logits(128256, 0);
  for (size_t id = 0; id < logits.size(); ++id) logits[id] = logits[id] / 8 + (id % 4096 < 160 ? 8.f : 0.f);
  check_draws(device(), logits, {{.temperature = 1, .top_k = 50}, {.temperature = 1, .top_k = 900, .top_p = 0.5f}}, 2);
}

using Probabilities = std::vector<double>;

Probabilities normalized(Probabilities weights) {
  const double total = std::reduce(weights.begin(), weights.end());
  for (double& weight : weights) weight /= total;
  return weights;
}

// For logits without ties.
Probabilities probabilities(const Logits& logits, const SampleRow& options) {
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::sort(ids, std::greater{}, [&](int32_t id) { return logits[id]; });
  if (options.top_k > 0) ids.resize(std::min<size_t>(options.top_k, ids.size()));
  Probabilities all(logits.size());
  for (const int32_t id : ids) all[id] = std::exp((double{logits[id]} - logits[ids[0]]) / options.temperature);
  all = normalized(all);
  double before = 0;
  for (const int32_t id : ids) {
    const bool kept = (options.top_p == 1 || before < options.top_p) && all[id] >= options.min_p * all[ids[0]];
    before += all[id];
    if (!kept) all[id] = 0;
  }
  return normalized(all);
}

// Many draws from one row, at position 1. Each has its own seed.
std::vector<int32_t> draw_each(Device& device, const Logits& logits, const Logits& guess, std::vector<SampleRow> rows) {
  const auto count = static_cast<int32_t>(rows.size());
  for (int32_t i = 0; i < count; ++i) {
    rows[i].slice = 0;
    rows[i].back = 1;
    rows[i].seed = i;
    rows[i].draft_row = 1;
  }
  const Sample op{.logits = device.matrix(DType::fp32, stacked(std::vector(count, logits))),
                  .batch = device.batch({.slices = {{.tokens = {0, 0}}}, .samples = rows}),
                  .out = device.array(std::vector<int32_t>(count)),
                  .draft_logits = device.matrix(DType::fp32, stacked({logits, guess}))};
  device->sample(op);
  std::vector<int32_t> tokens = device.read(op.out, count);
  device.release();
  return tokens;
}

// Row i's draft is drawn from `from` with the seed and position that the row itself will have, as a caller's may be.
std::vector<SampleRow> with_drafts(const SampleRow& options, Probabilities from, int count) {
  std::partial_sum(from.begin(), from.end(), from.begin());
  std::vector<SampleRow> rows(count, options);
  for (int i = 0; i < count; ++i) {
    rows[i].draft = static_cast<int32_t>(std::ranges::upper_bound(from, random_unit(i, 0, 1)) - from.begin());
  }
  return rows;
}

Logits guess_at(Logits logits) {
  Random random(7);
  for (float& logit : logits) logit += random.value(1, DType::fp32);
  return logits;
}

testing::AssertionResult is_judged_fairly(int32_t token, const SampleRow& row, const Probabilities& own,
                                          const Probabilities& guessed) {
  const double ratio = own[row.draft] / guessed[row.draft], bar = acceptance_unit(row, 1);
  if (token == row.draft) {
    if (ratio > 0 && ratio * (1 + tolerance) >= bar) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "kept with a ratio of " << ratio << " against " << bar;
  }
  if (ratio * (1 - tolerance) > bar) return testing::AssertionFailure() << "dropped with a ratio of " << ratio;
  Probabilities excess(own.size());
  for (size_t id = 0; id < own.size(); ++id) excess[id] = std::max(own[id] - guessed[id], 0.0);
  excess = normalized(excess);
  const double from = std::reduce(excess.begin(), excess.begin() + token), unit = replacement_unit(row, 1);
  if (excess.at(token) > 0 && from - tolerance <= unit && unit <= from + excess[token] + tolerance) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << token << " covers " << excess[token] << " from " << from << ", not " << unit;
}

TEST_P(Ops, DraftsAreKeptOrReplacedAsTheirProbabilitiesSay) {
  for (const auto& [vocabulary, count] : {std::pair{37, 60}, {50257, 8}}) {
    const Logits logits = bell_logits(vocabulary, 0), guess = guess_at(logits);
    for (const SampleRow& options : {SampleRow{.temperature = 1},
                                     {.temperature = 2, .top_k = 6, .min_p = 0.2f},
                                     {.temperature = 1.2f, .top_k = 20, .top_p = 0.8f, .draft_threshold = 0.7f},
                                     {.temperature = 2, .top_k = 4, .draft_threshold = 0}}) {
      const Probabilities own = probabilities(logits, options), guessed = probabilities(guess, options);
      std::vector<SampleRow> rows = with_drafts(options, guessed, count);
      const std::vector<int32_t> tokens = draw_each(device(), logits, guess, rows);
      for (int i = 0; i < count; ++i) {
        rows[i].seed = i;
        ASSERT_TRUE(is_judged_fairly(tokens[i], rows[i], own, guessed)) << vocabulary << ", " << options.top_k;
      }
    }
  }
}

TEST_P(Ops, ADraftThatItsLogitsCannotExplainChangesNoDraw) {
  const Logits logits{1, 2, 0, 1.5f, -1}, guess{-9, 0, 3, 1, 2};
  for (const float temperature : {0.f, 1.f}) {
    std::vector<SampleRow> rows(50, {.temperature = temperature, .top_k = 3});
    const std::vector<int32_t> plain = draw_each(device(), logits, guess, rows);
    for (size_t i = 0; i < rows.size(); ++i) rows[i].draft = i % 2 == 0 ? 0 : 5;  // outside the top 3, and no candidate
    EXPECT_EQ(draw_each(device(), logits, guess, rows), plain);
  }
}

// Pearson's test, with Wilson and Hilferty's limit for a significance of 1 in 10,000.
bool passes_chi_squared(const std::vector<int32_t>& tokens, const Probabilities& expected) {
  std::vector<double> counts(expected.size());
  for (const int32_t token : tokens) ++counts.at(token);
  double statistic = 0, freedom = -1;
  for (size_t id = 0; id < expected.size(); ++id) {
    const double mean = expected[id] * static_cast<double>(tokens.size());
    if (mean == 0 && counts[id] > 0) return false;
    if (mean == 0) continue;
    EXPECT_GE(mean, 5) << "too few draws for the test to be valid";
    statistic += (counts[id] - mean) * (counts[id] - mean) / mean;
    ++freedom;
  }
  const double variance = 2 / (9 * freedom);
  return statistic < freedom * std::pow(1 - variance + 3.719 * std::sqrt(variance), 3);
}

constexpr int num_draws = 4000;

Logits twelve_logits() { return {0.3f, 2, -1, 1.1f, 0, -0.6f, 1.6f, 0.7f, -1.4f, 1.3f, -0.2f, 0.5f}; }

// Each skew only drops tokens or shifts their shares, so the statistic itself must notice it.
TEST_P(Ops, EachSamplerPassesAChiSquaredTestThatItFailsWhenSkewed) {
  const Logits logits = twelve_logits();
  const std::pair<SampleRow, SampleRow> fair_and_skewed[] = {
      {{.temperature = 1}, {.temperature = 1.2f}},
      {{.temperature = 0.8f, .top_k = 6}, {.temperature = 0.8f, .top_k = 5}},
      {{.temperature = 1, .top_p = 0.9f}, {.temperature = 1, .top_p = 0.85f}},
      {{.temperature = 1.5f, .min_p = 0.2f}, {.temperature = 1.5f, .min_p = 0.25f}},
      {{.temperature = 1.2f, .top_k = 9, .top_p = 0.95f, .min_p = 0.2f},
       {.temperature = 0.9f, .top_k = 9, .top_p = 0.95f, .min_p = 0.12f}}};
  for (const auto& [fair, skewed] : fair_and_skewed) {
    SCOPED_TRACE(format_text("top_k {}, top_p {}, min_p {}", fair.top_k, fair.top_p, fair.min_p));
    const Probabilities expected = probabilities(logits, fair);
    EXPECT_TRUE(passes_chi_squared(draw_each(device(), logits, logits, std::vector(num_draws, fair)), expected));
    EXPECT_FALSE(passes_chi_squared(draw_each(device(), logits, logits, std::vector(num_draws, skewed)), expected));
  }
}

TEST_P(Ops, AcceptanceByLogitsPassesAChiSquaredTestThatItFailsWhenSkewed) {
  const Logits logits = twelve_logits(), guess = guess_at(logits);
  Logits sharper = guess;
  for (float& logit : sharper) logit *= 1.4f;
  for (const SampleRow& options : {SampleRow{.temperature = 1}, {.temperature = 1.3f, .top_k = 7}}) {
    const Probabilities expected = probabilities(logits, options), guessed = probabilities(guess, options);
    std::vector<SampleRow> rows = with_drafts(options, guessed, num_draws);
    const std::vector<int32_t> tokens = draw_each(device(), logits, guess, rows);
    EXPECT_TRUE(passes_chi_squared(tokens, expected));

    // Ignoring the drafts would pass too, but would keep fewer than the two distributions' overlap.
    double overlap = 0, kept = 0;
    for (size_t id = 0; id < logits.size(); ++id) overlap += std::min(expected[id], guessed[id]);
    for (int i = 0; i < num_draws; ++i) kept += tokens[i] == rows[i].draft ? 1 : 0;
    EXPECT_NEAR(kept / num_draws, overlap, 4 * std::sqrt(overlap * (1 - overlap) / num_draws));

    EXPECT_FALSE(passes_chi_squared(draw_each(device(), logits, sharper, rows), expected));
    for (SampleRow& row : rows) row.draft_threshold = 0.3f;
    EXPECT_FALSE(passes_chi_squared(draw_each(device(), logits, guess, rows), expected));
  }
}

}  // namespace
}  // namespace tessera::conformance
