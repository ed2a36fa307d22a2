// Editing, scoring and ranking logits, against float64.
#include <bit>
#include <limits>
#include <numeric>

#include "base/format.h"
#include "ops/sample_support.h"
#include "runner/edit_uploader.h"

namespace tessera::conformance {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

std::vector<Expected> log_softmax(const Logits& logits) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  const double log_total = std::log(total);
  std::vector<Expected> all;
  for (const float logit : logits) {
    const double value = logit - highest - log_total;
    all.push_back({value, tolerance + 2 * roundoff(DType::fp32) * std::abs(value)});
  }
  return all;
}

std::vector<int32_t> ranked_ids(const Logits& logits, int32_t num_ids) {
  std::vector<int32_t> ids(num_ids);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater{}, [&](int32_t id) { return logits[id]; });
  return ids;
}

// Appends an edit whose lists have random contents, and returns what it makes of the logits.
std::vector<Expected> add_random_edit(Random& random, RowEdit edit, const Logits& logits, RowEdits& edits) {
  const int size = static_cast<int>(logits.size());
  std::vector<Expected> expected = log_softmax(logits);
  for (int id = 0; edit.log_softmax == 0 && id < size; ++id) expected[id] = {logits[id]};
  const auto some_ids = [&](int count) {
    std::vector<int32_t> ids = random.permutation(size);
    ids.resize(count);
    return ids;
  };
  const auto add_pairs = [&](int count) {
    for (const int32_t id : some_ids(count)) {
      const float amount = random.value(5, DType::fp32);
      edits.words.insert(edits.words.end(), {id, std::bit_cast<int32_t>(amount)});
      expected[id] = Expected{expected[id].value + amount, expected[id].error}.rounded_to(DType::fp32);
    }
  };
  edit.first_word = static_cast<int32_t>(edits.words.size());
  edits.rows.push_back(edit);
  add_pairs(edit.num_biases);
  for (const int32_t id : some_ids(edit.num_repeats)) {
    edits.words.push_back(id);
    const double factor = expected[id].value < 0 ? edit.repetition_penalty : 1.0 / edit.repetition_penalty;
    expected[id] = Expected{expected[id].value * factor, expected[id].error * factor}.rounded_to(DType::fp32);
  }
  add_pairs(edit.num_penalties);
  for (int i = 0; i < edit.num_bans; ++i) expected[edits.words.emplace_back(random.below(size))] = {banned_logit};
  for (int id = 0; id < 32 * edit.num_mask_words; ++id) {
    if (id % 32 == 0) edits.words.push_back(0);
    if (random.below(4) > 0) {
      edits.words.back() |= static_cast<int32_t>(1u << id % 32);
    } else if (id < size) {
      expected[id] = {banned_logit};
    }
  }
  return expected;
}

HostMatrix run_edits(Device& device, const std::vector<Logits>& rows, const RowEdits& edits, int32_t planned_rows,
                     SampleRow* samples = nullptr) {
  const Matrix logits = device.matrix(DType::fp32, stacked(rows));
  const int64_t size_bytes = EditUploader::block_bytes(planned_rows, logits.num_columns);
  std::byte* block = device.allocate(size_bytes + 128);
  EditUploader uploader(*device.operator->(), block, size_bytes, 1);
  uploader.apply(edits, logits, samples);
  EXPECT_TRUE(device.is_poison(block + size_bytes, 128));
  return device.read(logits);
}

// The block is planned for one row, so the larger vocabularies take several uploads.
TEST_P(Ops, EditsApplyInOrderAndOnlyToTheirRows) {
  Random random(1);
  for (const int size : {5, 64, 1001, 20011}) {
    const int half = size / 2, mask = ceil_div(size, 32);
    const std::vector<Logits> rows(7, bell_logits(size, 0));
    std::vector<std::vector<Expected>> expected(rows.size());
    RowEdits edits;
    for (const RowEdit& edit : {RowEdit{.row = 4, .num_biases = 1},
                                {.row = 0, .num_mask_words = mask, .top_p = 0.25f},
                                {6, 0, 0, size, size, 1.7f, size, half, mask},
                                {.row = 2, .num_repeats = half, .repetition_penalty = 0.6f, .num_bans = 2, .top_p = 0},
                                {5, 0, 1, half, half, 1.3f, half, 1},
                                {.row = 1, .log_softmax = 1}}) {
      expected[edit.row] = add_random_edit(random, edit, rows[edit.row], edits);
    }
    for (const float logit : rows[3]) expected[3].push_back({logit});
    SampleRow* samples = device().array(std::vector<SampleRow>(rows.size(), {.top_p = 0.5f}));
    const HostMatrix actual = run_edits(device(), rows, edits, 1, samples);
    std::vector<float> top_ps;
    for (const SampleRow& sample : device().read(samples, 7)) top_ps.push_back(sample.top_p);
    EXPECT_EQ(top_ps, (std::vector{0.25f, 0.5f, 0.f, 0.5f, 0.5f, 0.5f, 0.5f}));
    for (int row = 0; row < actual.num_rows; ++row) {
      for (int id = 0; id < size; ++id) ASSERT_TRUE(matches(actual[row][id], expected[row][id], row, id));
    }
  }
}

TEST_P(Ops, EditsNeitherHideAnOverflowNorMakeOne) {
  const std::vector<Logits> rows(3, {infinity, -infinity, not_a_number, 3e38f, -3e38f});
  const auto huge = std::bit_cast<int32_t>(3e38f), tiny = std::bit_cast<int32_t>(-3e38f);
  const RowEdits edits{.rows = {{.row = 0, .log_softmax = 1, .num_biases = 5},
                                {.row = 1, .first_word = 10, .num_repeats = 4, .repetition_penalty = 1e-9f},
                                {.row = 2, .first_word = 14, .num_bans = 3, .num_mask_words = 1}},
                       .words = {0, tiny, 1, huge, 2, huge, 3, huge, 4, tiny, 0, 1, 2, 3, 0, 1, 2, 0b01000}};
  std::vector<Logits> expected = rows;
  expected[0][3] = expected[1][3] = -banned_logit;
  expected[0][4] = expected[2][4] = banned_logit;
  EXPECT_TRUE(same_bits(run_edits(device(), rows, edits, 3), stacked(expected)));
}

// Checks that nothing is written for an unscored row, or past the last.
std::vector<TokenScores> run_score(Device& device, const std::vector<Logits>& rows, int32_t num_candidates,
                                   const std::vector<int32_t>& tokens, const std::vector<int32_t>& num_top) {
  const int count = static_cast<int>(rows.size());
  const HostMatrix logits = stacked(rows);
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
  const std::vector<Expected> expected = log_softmax(logits);
  EXPECT_TRUE(matches(scores.logprob, expected[token], 0, token));

  const std::vector<int32_t> ids = ranked_ids(logits, num_candidates);
  ASSERT_EQ(scores.num_top, std::min(num_top, num_candidates));
  for (int32_t i = 0; i < scores.num_top; ++i) {
    EXPECT_EQ(scores.top[i].token, ids[i]) << "alternative " << i;
    EXPECT_TRUE(matches(scores.top[i].logprob, expected[ids[i]], 0, ids[i]));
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
  std::vector<Logits> rows(5, bell_logits(4099, 0));
  rows[0][0] = not_a_number;
  rows[1][2000] = infinity;
  rows[2][4098] = -infinity;
  const auto scores = run_score(device(), rows, 4000, {9, 9, 9, non_finite_token, 9}, {5, 5, 0, 5, 5});
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(std::isnan(scores[i].logprob) && scores[i].num_top == 0) << "row " << i;
  check_scores(scores[4], rows[4], 4000, 9, 5);
}

TEST_P(Ops, BeamCandidatesAreTheLargestLogitsWithTheirLogProbabilities) {
  for (const int vocabulary : {7, 1001, 128256}) {
    const int num_ids = vocabulary - 2;
    std::vector<Logits> rows(6, bell_logits(vocabulary, 0));
    for (float& logit : rows[2]) logit = std::round(logit / 4);  // ties, and both zeros
    std::ranges::sort(rows[3]);  // the largest are neighbours, and two are no candidates
    std::fill(rows[4].begin() + 2, rows[4].end(), banned_logit);
    rows[5][3] = not_a_number;
    std::vector<int32_t> offsets{0};
    for (const int count : {6, 0, 66, max_row_candidates, 4, 3})
      offsets.push_back(offsets.back() + std::min(count, num_ids));
    const CandidateLists lists{device().array(offsets),
                               device().array(std::vector<Candidate>(offsets.back() + 1, {-9}))};
    const Matrix logits = device().matrix(DType::fp32, stacked(rows));
    Matrix choosable = logits;
    choosable.num_columns = num_ids;
    device()->find_candidates({choosable, lists});
    device()->score({logits, num_ids, device().array(std::vector<int32_t>(6)), device().array(std::vector<int32_t>(6)),
                     device().array(std::vector<TokenScores>(6)), lists});

    const std::vector<Candidate> found = device().read(lists.candidates, offsets.back() + 1);
    for (int row = 0; row < 5; ++row) {
      const std::vector<int32_t> ids = ranked_ids(rows[row], num_ids);
      const std::vector<Expected> expected = log_softmax(rows[row]);
      for (int place = 0; place < offsets[row + 1] - offsets[row]; ++place) {
        const auto [token, score, logprob] = found[offsets[row] + place];
        ASSERT_EQ(token, ids[place]) << "row " << row << ", place " << place;
        ASSERT_EQ(score, rows[row][token]);
        ASSERT_TRUE(matches(logprob, expected[token], row, token));
      }
    }
    for (int i = offsets[5]; i < offsets[6]; ++i) EXPECT_EQ(found[i].token, non_finite_token);
    EXPECT_EQ(found.back().token, -9) << "written past the last list";
  }
}

}  // namespace
}  // namespace tessera::conformance
