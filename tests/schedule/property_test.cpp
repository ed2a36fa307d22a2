// Drives the scheduler with seeded random arrivals, choices, cancellations, forks and truncations on a tiny cache.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "base/portable.h"
#include "schedule/fake_runner.h"

namespace tessera {
namespace {

// What happened over all the seeds, to show that the test reached it.
using Tally = std::map<std::string, int64_t>;

class Simulation {
 public:
  Simulation(uint64_t seed, int plans_outstanding, Tally& tally)
      : seed_(seed),
        plans_outstanding_(plans_outstanding),
        tally_(tally),
        options_(random_options()),
        scheduler_(options_),
        runner_(options_) {
    for (auto& stem : stems_) stem = random_tokens(options_.limits.max_context);
  }

  void run() {
    for (int turn = 0; turn < 300 && !testing::Test::HasFailure(); ++turn) {
      disturb();
      advance();
    }
    for (int turn = 0; (!live_.empty() || !in_flight_.empty()) && !testing::Test::HasFailure(); ++turn) {
      ASSERT_LT(turn, 20000) << "livelock";
      advance();
    }
    EXPECT_EQ(scheduler_.num_used_pages(), 0);
    EXPECT_EQ(scheduler_.num_running() + scheduler_.num_waiting(), 0);
    tally_["preemptions"] += scheduler_.counters().num_preemptions;
    tally_["cached tokens"] += scheduler_.counters().num_cached_tokens;
    check_that_every_row_came_back();
  }

 private:
  struct Request {
    std::vector<int32_t> tokens;
    int32_t num_prompt_tokens = 0;
    SequenceOptions options;
    SequenceId first_choice = 0;  // of its request, if that has several
    bool has_begun = false;       // it has had an event
  };

  int32_t between(int32_t least, int32_t most) {
    return least + static_cast<int32_t>(random_bits(seed_, 0, counter_++) % (most - least + 1));
  }
  bool one_in(int32_t count) { return between(1, count) == 1; }

  std::vector<int32_t> random_tokens(int32_t count) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = between(0, FakeRunner::vocab_size - 1);
    return tokens;
  }

  SchedulerOptions random_options() {
    SchedulerOptions options{
        .limits = {.max_tokens = between(1, 24), .max_slices = between(1, 8), .max_context = between(8, 48)},
        .page_size = between(1, 6),
        .prefix_cache = !one_in(6)};
    const int32_t one_sequence = ceil_div(options.limits.max_context, options.page_size);
    options.num_pages = std::max(options.limits.max_slices, one_in(3) ? one_sequence : between(1, 3) * one_sequence);
    options.num_pages = std::max(options.num_pages, one_sequence);
    if (one_in(3)) options.hash_mask = 7;
    return options;
  }

  void arrive() {
    const std::vector<int32_t>& stem = stems_[between(0, 2)];
    const int32_t size = between(1, std::min<int32_t>(std::ssize(stem), options_.limits.max_context - 1));
    Request request{.tokens = {stem.begin(), stem.begin() + size}, .num_prompt_tokens = size};
    if (one_in(2)) request.tokens[between(0, size - 1)] = between(0, FakeRunner::vocab_size - 1);
    if (one_in(12)) request.tokens[between(0, size - 1)] = FakeRunner::poison_token;
    if (!one_in(4)) request.options.max_tokens = between(0, 24);
    request.options.sampling.seed = between(0, 3);
    request.options.stop_tokens = random_tokens(between(0, 2));
    if (one_in(5)) request.options.cache_salt = "salt";
    if (one_in(3)) request.options.num_top = between(0, max_top_logprobs);
    if (one_in(3)) request.options.num_prompt_top = between(0, max_top_logprobs);
    const int32_t num_choices = one_in(4) ? between(2, 4) : 1;
    if (num_choices > 1) request.first_choice = last_id_ + 1;
    scheduler_.add(last_id_ + 1, request.tokens, request.options, num_choices);
    for (int32_t choice = 0; choice < num_choices; ++choice) {
      request.options.sampling.choice = choice;
      live_[++last_id_] = request;
    }
  }

  void disturb() {
    if (live_.size() < 10 && one_in(4)) arrive();
    if (live_.empty()) return;
    auto& [id, request] = *std::next(live_.begin(), between(0, static_cast<int32_t>(live_.size()) - 1));
    const int32_t action = between(0, 24);
    if (action == 0) {
      EXPECT_TRUE(scheduler_.cancel(id));
      EXPECT_FALSE(scheduler_.cancel(id));
      tally_["first choices cancelled early"] += id == request.first_choice && !request.has_begun ? 1 : 0;
      live_.erase(SequenceId{id});
      ++tally_["cancellations"];
    } else if (request.first_choice != 0 && !request.has_begun) {
      return;  // it may have yet to fork
    } else if (action <= 3 && live_.size() < 12) {
      Request child = request;
      child.options.sampling.choice = ++last_id_;
      scheduler_.fork(id, last_id_, child.options.sampling);
      live_[last_id_] = child;
      ++tally_["forks"];
    } else if (action <= 7) {
      stems_[0] = request.tokens;  // so that someone asks for the pages that are about to be overwritten
      request.tokens.resize(between(request.num_prompt_tokens, static_cast<int32_t>(request.tokens.size())));
      scheduler_.truncate(id, static_cast<int32_t>(request.tokens.size()));
      ++tally_["truncations"];
    }
  }

  void advance() {
    ASSERT_EQ(scheduler_.num_running() + scheduler_.num_waiting(), std::ssize(live_));
    if (std::ssize(in_flight_) < plans_outstanding_) {
      if (const StepPlan& plan = scheduler_.plan(); !plan.empty()) {
        check_plan(plan);
        in_flight_.push_back(plan);
        if (std::ssize(in_flight_) < plans_outstanding_ || one_in(2)) return;
      }
    }
    if (in_flight_.empty()) {
      ASSERT_TRUE(live_.empty()) << "deadlock";
      return;
    }
    std::set<int32_t> busy_pages;
    for (const StepPlan& plan : in_flight_) {
      busy_pages.insert(plan.pages.begin(), plan.pages.end());
      for (const PageCopy& copy : plan.copies) busy_pages.insert(copy.from);
    }
    ASSERT_GE(scheduler_.num_used_pages(), std::ssize(busy_pages)) << "a page was freed under an outstanding step";
    const StepResult result = runner_.run(in_flight_.front());
    in_flight_.pop_front();
    for (const SequenceEvent& event : scheduler_.commit(result)) check_event(event);
  }

  void check_plan(const StepPlan& plan) {
    EXPECT_LE(std::ssize(plan.tokens), options_.limits.max_tokens);
    std::set<int32_t> rows;
    int32_t next_token = 0;
    for (const Slice& slice : plan.slices) {
      EXPECT_TRUE(slice.row >= 0 && slice.row < options_.limits.max_slices && rows.insert(slice.row).second);
      EXPECT_EQ(slice.first_token, next_token);
      EXPECT_GT(slice.num_tokens, 0);
      EXPECT_LT(slice.position + slice.num_tokens, options_.limits.max_context);
      next_token += slice.num_tokens;
    }
    EXPECT_EQ(next_token, std::ssize(plan.tokens));
    EXPECT_LE(plan.num_top.size() + plan.prompt_scoring.from.size(), plan.tokens.size());
    tally_["copies"] += std::ssize(plan.copies);
    tally_["chunks"] += std::ssize(plan.slices) - std::ssize(plan.samples);
    tally_["pending tokens"] += std::ranges::count(plan.tokens, pending_token);
  }

  void check_scores(const SequenceEvent& event, const Request& request) {
    const SequenceOptions& options = request.options;
    ASSERT_EQ(event.scores.has_value(), options.num_top != unscored && event.token != no_token);
    if (event.scores) {
      ASSERT_EQ(event.scores->logprob, FakeRunner::logprob(request.tokens, event.token));
      ASSERT_EQ(event.scores->num_top, options.num_top);
      ++tally_["scores"];
    }
    ASSERT_EQ(event.prompt_scores != nullptr, options.num_prompt_top != unscored && !request.has_begun);
    if (!event.prompt_scores) return;
    ASSERT_EQ(std::ssize(*event.prompt_scores), request.num_prompt_tokens - 1);
    for (int32_t i = 1; i < request.num_prompt_tokens; ++i) {
      const TokenScores& scores = (*event.prompt_scores)[i - 1];
      ASSERT_EQ(scores.logprob, FakeRunner::logprob(std::span(request.tokens).first(i), request.tokens[i]));
      ASSERT_EQ(scores.num_top, options.num_prompt_top);
    }
    ++tally_["scored prompts"];
  }

  void check_event(const SequenceEvent& event) {
    ASSERT_TRUE(live_.contains(event.id)) << "an event after the end";
    Request& request = live_[event.id];
    const int32_t drawn = FakeRunner::next_token(request.tokens, request.options.sampling);
    ASSERT_EQ(event.token, request.options.max_tokens == 0 && drawn != non_finite_token ? no_token : drawn);
    if (drawn != non_finite_token) check_scores(event, request);
    tally_["later choices"] += request.first_choice != 0 && event.id != request.first_choice ? 1 : 0;
    request.has_begun = true;
    request.tokens.push_back(event.token);

    const auto size = static_cast<int32_t>(request.tokens.size());
    FinishReason expected = FinishReason::none;
    if (event.token == non_finite_token) {
      expected = FinishReason::error;
      ++tally_["errors"];
    } else if (event.token == no_token) {
      expected = FinishReason::length;
      ++tally_["empty answers"];
    } else if (std::ranges::count(request.options.stop_tokens, event.token) > 0) {
      expected = FinishReason::stop;
      ++tally_["stops"];
    } else if (size - request.num_prompt_tokens == request.options.max_tokens || size == options_.limits.max_context) {
      expected = FinishReason::length;
      ++tally_["lengths"];
    }
    ASSERT_EQ(event.finish, expected);
    if (expected == FinishReason::none) return;
    if (one_in(3)) stems_[1] = {request.tokens.begin(), request.tokens.end() - 1};  // a conversation goes on
    live_.erase(event.id);
  }

  void check_that_every_row_came_back() {
    for (int32_t i = 0; i < options_.limits.max_slices; ++i) scheduler_.add(++last_id_, {0}, {.max_tokens = 1});
    while (!scheduler_.plan().empty()) continue;
    EXPECT_EQ(scheduler_.num_running(), options_.limits.max_slices);
  }

  uint64_t seed_;
  uint32_t counter_ = 0;
  int plans_outstanding_;
  Tally& tally_;
  SchedulerOptions options_;
  Scheduler scheduler_;
  FakeRunner runner_;
  std::vector<int32_t> stems_[3];
  std::map<SequenceId, Request> live_;
  std::deque<StepPlan> in_flight_;
  SequenceId last_id_ = 0;
};

class SchedulerProperty : public testing::TestWithParam<int> {};

TEST_P(SchedulerProperty, EveryRequestGetsTheTokensItWouldAloneAndEveryPageComesBack) {
  Tally tally;
  for (uint64_t seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation(seed, GetParam(), tally).run();
  }
  if (HasFailure()) return;
  for (const char* what :
       {"preemptions", "cached tokens", "copies", "chunks", "cancellations", "forks", "truncations", "errors", "stops",
        "lengths", "scores", "scored prompts", "later choices", "empty answers"}) {
    EXPECT_GT(tally[what], 1000) << what;
  }
  EXPECT_GT(tally["first choices cancelled early"], 100);
  EXPECT_EQ(tally["pending tokens"] > 0, GetParam() > 1);
}

INSTANTIATE_TEST_SUITE_P(PlansOutstanding, SchedulerProperty, testing::Values(1, 2, 4),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tessera
