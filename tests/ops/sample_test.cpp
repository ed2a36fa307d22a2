// The operations on logits. Each draw, and each score, must lie where the float64 distribution puts it.
#include <algorithm>
#include <limits>
#include <numeric>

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

TEST_P(Ops, AddToLogitsChangesOnlyTheNamedLogits) {
  Random random(1);
  for (const int count : {1, 5000}) {
    HostMatrix expected = random_matrix(random, 7, 1001, 5, DType::fp32);
    const Matrix logits = device().matrix(DType::fp32, expected);
    std::vector<LogitDelta> deltas;
    for (const int32_t index : random.permutation(7 * 1001)) {
      deltas.push_back({index / 1001, index % 1001, random.value(50, DType::fp32)});
    }
    for (const auto& [row, token, amount] : std::span(deltas).first(count)) expected[row][token] += amount;
    device()->add_to_logits({.logits = logits, .deltas = device().array(deltas), .num_deltas = count});
    EXPECT_TRUE(same_bits(device().read(logits), expected));
  }
}

TEST_P(Ops, MaskLogitsBansClearBitsButKeepsWhatIsNotFinite) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  Random random(2);
  for (const int vocabulary : {5, 64, 1001, 50257}) {
    HostMatrix expected = random_matrix(random, 6, vocabulary, 5, DType::fp32);
    std::ranges::copy(Logits{infinity, -infinity, std::numeric_limits<float>::quiet_NaN()}, expected[4]);
    const Matrix logits = device().matrix(DType::fp32, expected);
    const std::vector<int32_t> rows{4, 0, 5, 2};  // nothing is allowed, then everything, then some
    const int num_words = ceil_div(vocabulary, 32);
    std::vector<uint32_t> masks(rows.size() * num_words);
    for (int i = 0; i < std::ssize(rows); ++i) {
      for (int id = 0; id < vocabulary; ++id) {
        if (i == 1 || (i > 1 && random.below(i) == 0)) {
          masks[i * num_words + id / 32] |= 1u << id % 32;
        } else if (std::isfinite(expected[rows[i]][id])) {
          expected[rows[i]][id] = banned_logit;
        }
      }
    }
    device()->mask_logits(
        {.logits = logits, .rows = device().array(rows), .masks = device().array(masks), .num_masks = 4});
    EXPECT_TRUE(same_bits(device().read(logits), expected));
  }
}

// Checks that nothing is written for an unscored row, or past the last.
std::vector<TokenScores> run_score(Device& device, const std::vector<Logits>& rows, int32_t num_candidates,
                                   const std::vector<int32_t>& tokens, const std::vector<int32_t>& num_top) {
  const int count = static_cast<int>(rows.size());
  HostMatrix logits{count, static_cast<int>(rows[0].size())};
  for (int i = 0; i < count; ++i) std::ranges::copy(rows[i], logits[i]);
  auto* out = reinterpret_cast<TokenScores*>(device.allocate((count + 1) * int64_t{sizeof(TokenScores)}));
  const Matrix on_device = device.matrix(DType::fp32, logits);
  device->score({on_device, num_candidates, device.array(tokens), device.array(num_top), out});
  for (int i = 0; i <= count; ++i) {
    EXPECT_EQ(device.is_poison(out + i, sizeof(TokenScores)), i == count || num_top[i] == unscored) << "row " << i;
  }
  EXPECT_TRUE(same_bits(device.read(on_device), logits));
  return device.read(out, count);
}

void check_scores(const TokenScores& scores, const Logits& logits, int32_t num_candidates, int32_t token,
                  int32_t num_top) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  const auto expected = [&](int32_t id) {
    const double value = logits[id] - highest - std::log(total);
    return Expected{value, tolerance + 2 * roundoff(DType::fp32) * std::abs(value)};
  };
  EXPECT_TRUE(matches(scores.logprob, expected(token), 0, token));

  std::vector<int32_t> ids(num_candidates);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater{}, [&](int32_t id) { return logits[id]; });
  ASSERT_EQ(scores.num_top, std::min(num_top, num_candidates));
  for (int32_t i = 0; i < scores.num_top; ++i) {
    EXPECT_EQ(scores.top[i].token, ids[i]) << "alternative " << i;
    EXPECT_TRUE(matches(scores.top[i].logprob, expected(ids[i]), 0, ids[i]));
    // Clients tell a greedy token by comparing the two.
    EXPECT_TRUE(ids[i] != token || scores.top[i].logprob == scores.logprob);
  }
}

TEST_P(Ops, ScoreGivesTheLogSoftmaxAndTheLikeliestCandidates) {
  for (const int vocabulary : {5, 1001, 151936}) {
    const int last = vocabulary - 1;
    std::vector<Logits> rows(8, bell_logits(vocabulary, 0));
    rows[1] = bell_logits(vocabulary, -300);
    for (float& logit : rows[3]) logit = std::round(logit / 4);  // ties, and both zeros
    std::ranges::fill(rows[4], 1e4f);
    std::ranges::sort(rows[5]);  // the likeliest are neighbours, and some are no candidates
    rows[6][2] = 200;
    const std::vector<int32_t> tokens{last, 0, 1, 2, 3, last - 2, 1, 4};
    const std::vector<int32_t> num_top{20, 1, unscored, 20, 7, 20, 3, 0};
    const std::vector<TokenScores> scores = run_score(device(), rows, vocabulary - 2, tokens, num_top);
    for (size_t i = 0; i < rows.size(); ++i) {
      SCOPED_TRACE(format_text("vocabulary {}, row {}", vocabulary, i));
      if (num_top[i] != unscored) check_scores(scores[i], rows[i], vocabulary - 2, tokens[i], num_top[i]);
    }
  }
}

TEST_P(Ops, ScoreReportsNonFiniteLogitsInTheirRowAlone) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  std::vector<Logits> rows(5, bell_logits(4099, 0));
  rows[0][0] = std::numeric_limits<float>::quiet_NaN();
  rows[1][2000] = infinity;
  rows[2][4098] = -infinity;
  const auto scores = run_score(device(), rows, 4000, {9, 9, 9, non_finite_token, 9}, {5, 5, 0, 5, 5});
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(std::isnan(scores[i].logprob) && scores[i].num_top == 0) << "row " << i;
  check_scores(scores[4], rows[4], 4000, 9, 5);
}

}  // namespace
}  // namespace tessera::conformance
