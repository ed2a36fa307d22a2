// Beam search on made-up models, against one that ranks the whole vocabulary; and drafts from n-grams.
#include "schedule/beam_search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "base/random.h"
#include "schedule/ngram_drafts.h"

namespace tessera {
namespace {

using Tokens = std::vector<int32_t>;
using Model = std::function<std::vector<float>(const Tokens&)>;  // the next token's log-probabilities

constexpr float banned = std::numeric_limits<float>::lowest();

Model random_model(uint64_t seed, int32_t vocab_size) {
  return [=](const Tokens& tokens) {
    uint64_t key = seed;
    for (const int32_t token : tokens) key = scramble(key + token);
    std::vector<float> logprobs(vocab_size);
    for (int32_t id = 0; id < vocab_size; ++id) logprobs[id] = -4 * random_unit(key, 0, id);
    return logprobs;
  };
}

std::vector<Candidate> best_first(const std::vector<float>& logprobs) {
  std::vector<Candidate> all;
  all.reserve(logprobs.size());
  for (int32_t id = 0; id < std::ssize(logprobs); ++id) all.push_back({id, logprobs[id], logprobs[id] - 100});
  std::ranges::stable_sort(all, std::greater{}, &Candidate::score);
  return all;
}

std::vector<Hypothesis> search(const Model& model, const BeamOptions& options) {
  BeamSearch beams(options);
  for (std::vector<Tokens> running(1); !running.empty();) {
    std::vector<std::vector<Candidate>> lists(running.size());
    std::vector<TokenScores> scores(running.size());
    std::vector<BeamRow> rows;
    for (size_t i = 0; i < running.size(); ++i) {
      lists[i] = best_first(model(running[i]));
      lists[i].resize(std::min(std::ssize(lists[i]), candidates_per_beam(options)));
      scores[i] = {.num_top = 1, .top = {{lists[i][0].token}}};
      rows.push_back({lists[i], &scores[i]});
    }
    std::vector<Tokens> next;
    for (const auto [parent, token] : beams.advance(rows)) next.emplace_back(running[parent]).push_back(token);
    running = next;
  }
  return beams.hypotheses();
}

// Ranks every continuation of every beam, and keeps max(2, 1 + end ids) times the width of them.
std::vector<Hypothesis> plain_search(const Model& model, const BeamOptions& options) {
  const auto over_length = [&](float sum, int32_t length) {
    return sum / static_cast<float>(std::pow(length, double{options.length_penalty}));
  };
  std::vector<Hypothesis> running(1), finished;
  for (int32_t length = 1; !running.empty(); ++length) {
    std::vector<Hypothesis> ranked;
    for (const Hypothesis& beam : running) {
      float siblings = 0;
      for (const Candidate& child : best_first(model(beam.tokens))) {
        Hypothesis& longer = ranked.emplace_back(beam);
        longer.tokens.push_back(child.token);
        longer.sum += child.score;
        longer.score = longer.sum - options.diversity * siblings++;
      }
    }
    std::ranges::stable_sort(ranked, std::greater{}, &Hypothesis::score);
    ranked.resize(std::min(ranked.size(), std::max<size_t>(2, 1 + options.stop_tokens.size()) * options.width));
    running.clear();
    for (int32_t rank = 0; rank < std::ssize(ranked); ++rank) {
      Hypothesis& each = ranked[rank];
      each.score = over_length(each.sum, length);
      if (length == options.max_tokens) each.finish = FinishReason::length;
      if (std::ranges::count(options.stop_tokens, each.tokens.back()) > 0) each.finish = FinishReason::stop;
      if (each.finish != FinishReason::none && rank < options.width) finished.push_back(each);
      if (each.finish == FinishReason::none && std::ssize(running) < options.width) running.push_back(each);
    }
    std::ranges::stable_sort(finished, std::greater{}, &Hypothesis::score);
    if (std::ssize(finished) < options.width) continue;
    finished.resize(options.width);
    const bool at_most = options.early_stopping == EarlyStopping::never && options.length_penalty > 0;
    const auto has_hope = [&](const Hypothesis& beam) {
      return over_length(beam.sum, at_most ? options.max_tokens : length) > finished.back().score;
    };
    if (options.early_stopping == EarlyStopping::when_full || std::ranges::none_of(running, has_hope)) break;
  }
  return finished;
}

std::vector<Tokens> tokens_of(const std::vector<Hypothesis>& hypotheses) {
  std::vector<Tokens> all(hypotheses.size());
  std::ranges::transform(hypotheses, all.begin(), &Hypothesis::tokens);
  return all;
}

TEST(BeamSearch, AFewCandidatesFromEachBeamGiveWhatTheWholeVocabularyDoes) {
  for (uint32_t seed = 0; seed < 600; ++seed) {
    const auto pick = [&](uint32_t which, const auto& from) { return from[random_bits(seed, which, 0) % from.size()]; };
    const BeamOptions options{.width = seed % 100 == 0 ? max_beam_width : pick(0, Tokens{2, 3, 4, 8}),
                              .max_tokens = pick(1, Tokens{1, 2, 5, 12}),
                              .length_penalty = pick(2, std::vector{-1.f, 0.f, 0.6f, 1.f, 2.f}),
                              .early_stopping = static_cast<EarlyStopping>(seed % 3),
                              .diversity = pick(3, std::vector{0.f, 0.f, 0.4f}),
                              .stop_tokens = pick(4, std::vector<Tokens>{{}, {0}, {1, 4, 2}})};
    const Model model = random_model(seed, pick(5, Tokens{5, 20}));
    const std::vector<Hypothesis> actual = search(model, options), expected = plain_search(model, options);
    ASSERT_EQ(tokens_of(actual), tokens_of(expected)) << "seed " << seed;
    for (size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i].sum, expected[i].sum);
      ASSERT_EQ(actual[i].score, expected[i].score);
      ASSERT_EQ(actual[i].finish, expected[i].finish);
    }
  }
}

TEST(BeamSearch, AHypothesisCarriesTheRawScoresOfItsOwnPath) {
  const Model model = random_model(1, 20);
  for (const Hypothesis& hypothesis : search(model, {.width = 4, .max_tokens = 6})) {
    Tokens before;
    ASSERT_EQ(hypothesis.scores.size(), 6);
    for (const TokenScores& scores : hypothesis.scores) {
      const int32_t token = hypothesis.tokens[before.size()];
      EXPECT_EQ(scores.logprob, model(before)[token] - 100);
      EXPECT_EQ(scores.top[0].token, best_first(model(before))[0].token);
      before.push_back(token);
    }
  }
}

TEST(BeamSearch, AStopSequenceEndsABeamButNotBeforeMinTokens) {
  const Model alternating = [](const Tokens& tokens) {
    return tokens.size() % 2 == 0 ? std::vector{-0.1f, -9.f, -20.f} : std::vector{-9.f, -0.1f, -20.f};
  };
  BeamOptions options{.max_tokens = 9, .length_penalty = 0, .stop_sequences = {{2, 2, 0}, {0, 1}}};
  EXPECT_EQ(search(alternating, options)[0].tokens, (Tokens{0, 1}));
  options.min_tokens = 3;
  EXPECT_EQ(search(alternating, options)[0].tokens, (Tokens{0, 1, 0, 1}));
  EXPECT_EQ(search(alternating, options)[0].finish, FinishReason::stop);
}

TEST(BeamSearch, BansLeaveFewerHypothesesButNeverNone) {
  const auto always = [](const std::vector<float>& logprobs) { return [=](const Tokens&) { return logprobs; }; };
  EXPECT_EQ(tokens_of(search(always({banned, -1, banned}), {.width = 3, .max_tokens = 2})),
            std::vector<Tokens>(1, {1, 1}));
  EXPECT_EQ(search(always({banned, banned}), {.width = 3, .max_tokens = 2}).size(), 1);
}

TEST(NgramDrafts, TheLongestMatchWinsAndThenTheLatest) {
  const auto drafts = [](const Tokens& tokens) { return NgramDrafts(100).propose(tokens, 3); };
  EXPECT_EQ(drafts({7, 1, 2, 3, 4, 5, 8, 1, 2, 6, 7, 1, 2}), (Tokens{3, 4, 5}));
  EXPECT_EQ(drafts({7, 1, 2, 3, 4, 5, 8, 1, 2, 6, 9, 1, 2}), (Tokens{6, 9, 1}));
  EXPECT_EQ(drafts({1, 2, 1, 2}), (Tokens{1, 2, 1}));
  EXPECT_EQ(drafts({1, 2, 3, 100, 4, 1, 2}), (Tokens{3}));
  for (const Tokens& unmatched : {Tokens{}, {1}, {1, 1}, {1, 2, 3, 2}}) EXPECT_EQ(drafts(unmatched), Tokens{});
}

TEST(NgramDrafts, AGrowingSequenceGetsWhatAFreshOneDoes) {
  NgramDrafts growing(6);
  Tokens tokens;
  int64_t num_proposed = 0;
  for (uint32_t i = 0; i < 400; ++i) {
    tokens.push_back(static_cast<int32_t>(random_bits(1, 0, i) % 6));
    if (i % 3 == 0) continue;
    const Tokens drafts = growing.propose(tokens, 4);
    ASSERT_EQ(drafts, NgramDrafts(6).propose(tokens, 4));
    num_proposed += std::ssize(drafts);
  }
  EXPECT_GT(num_proposed, 800);
}

}  // namespace
}  // namespace tessera
