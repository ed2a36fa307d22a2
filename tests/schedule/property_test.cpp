// Drives the scheduler with seeded random requests, beams, drafts, pauses, forks and truncations on a tiny cache.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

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
    for (auto& [id, request] : live_) set_paused(id, false);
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
    bool is_paused = false;
    bool has_reported = false;  // as a beam

    bool is_beam() const { return options.num_candidates > 0; }
  };

  // Of the slice that computes the last of so many tokens.
  Slice kind_of(const Request& request, size_t length) const {
    return {.adapter = request.options.adapter,
            .prefix_keys = options_.two_positions ? request.num_prompt_tokens - 1 : 0,
            .long_context = options_.short_context > 0 && std::cmp_greater(length, options_.short_context) ? 1 : 0};
  }

  int32_t next_token(const Request& request, std::span<const int32_t> history) const {
    return FakeRunner::next_token(history, request.options.sampling, kind_of(request, history.size()));
  }

  bool is_full(const Request& request) const {
    const auto size = static_cast<int32_t>(request.tokens.size());
    return size - request.num_prompt_tokens == request.options.max_tokens || size == options_.limits.max_context;
  }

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
        .layout = {.page_size = between(1, 6)},
        .prefix_cache = !one_in(6)};
    options.limits.max_samples = options.limits.max_slices + between(0, 8);
    if (one_in(5)) options.short_context = between(2, options.limits.max_context);
    if (one_in(10)) {
      options.two_positions = true;
      options.prefix_cache = false;
    } else if (one_in(2)) {
      std::vector<int32_t>& windows = options.layout.windows;
      windows.assign(between(0, 1), one_in(4) ? between(2, 14) : 0);
      windows.insert(windows.end(), between(1, 2), between(2, 14));
    }
    const auto one_sequence = static_cast<int32_t>(options.layout.pages_needed(options.limits.max_context));
    options.num_pages = std::max(options.limits.max_slices * options.layout.num_groups(),
                                 one_in(3) ? one_sequence : between(1, 3) * one_sequence);
    if (one_in(3)) options.hash_mask = 7;
    if (one_in(4)) options.num_stages = plans_outstanding_;
    return options;
  }

  void arrive() {
    const std::vector<int32_t>& stem = stems_[between(0, 2)];
    const int32_t longest = options_.two_positions ? options_.limits.max_tokens : options_.limits.max_context;
    const int32_t size =
        between(1, std::min({static_cast<int32_t>(stem.size()), options_.limits.max_context - 1, longest}));
    Request request{.tokens = {stem.begin(), stem.begin() + size}, .num_prompt_tokens = size};
    if (one_in(2)) request.tokens[between(0, size - 1)] = between(0, FakeRunner::vocab_size - 1);
    if (one_in(12)) request.tokens[between(0, size - 1)] = FakeRunner::poison_token;
    if (!one_in(4)) request.options.max_tokens = between(0, 24);
    request.options.sampling.seed = between(0, 3);
    request.options.stop_tokens = random_tokens(between(0, 2));
    if (one_in(5)) request.options.cache_salt = "salt";
    if (one_in(3)) request.options.num_top = between(0, max_top_logprobs);
    if (one_in(3)) request.options.num_prompt_top = between(0, max_top_logprobs);
    if (one_in(4)) request.options.stop_sequences = {random_tokens(1), random_tokens(2)};
    request.options.min_tokens = between(0, 6);
    if (one_in(4)) request.options.adapter = between(0, 1);
    request.options.wants_logits = one_in(4);
    request.options.wants_prompt_logits = request.options.num_prompt_top != unscored && one_in(2);
    if (request.options.max_tokens > 0 && one_in(5)) {
      request.options.num_beams = between(1, std::min(max_width, options_.limits.max_slices));
      request.options.num_candidates = between(1, 3);
      request.first_choice = last_id_ + 1;
      scheduler_.add(request.first_choice, request.tokens, request.options);
      live_[request.first_choice] = request;
      last_id_ += max_width;
      return;
    }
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
    const int32_t action = between(0, 27);
    if (request.is_beam()) {
      if (action == 0) end_search(request.first_choice);
    } else if (action == 0) {
      EXPECT_TRUE(scheduler_.cancel(id));
      EXPECT_FALSE(scheduler_.cancel(id));
      tally_["first choices cancelled early"] += id == request.first_choice && !request.has_begun ? 1 : 0;
      live_.erase(SequenceId{id});
      ++tally_["cancellations"];
    } else if (request.first_choice != 0 && !request.has_begun) {
      return;  // it may have yet to fork
    } else if (action <= 3 && live_.size() < 12) {
      Request child = request;
      child.is_paused = false;
      child.options.sampling.choice = ++last_id_;
      scheduler_.fork(id, last_id_, child.options.sampling);
      live_[last_id_] = child;
      ++tally_["forks"];
    } else if (action <= 7) {
      stems_[0] = request.tokens;  // so that someone asks for the pages that are about to be overwritten
      request.tokens.resize(between(request.num_prompt_tokens, static_cast<int32_t>(request.tokens.size())));
      scheduler_.truncate(id, static_cast<int32_t>(request.tokens.size()));
      ++tally_["truncations"];
    } else if (action == 8) {
      scheduler_.drop_samples(id);
      set_paused(id, true);
      ++tally_["pauses"];
    } else if (request.is_paused) {
      set_paused(id, false);
    } else {
      propose(id, request);
    }
  }

  void set_paused(SequenceId id, bool is_paused) {
    scheduler_.set_paused(id, is_paused);
    live_[id].is_paused = is_paused;
  }

  // Mostly right. A poisonous one spoils the rows before it too.
  void propose(SequenceId id, const Request& request) {
    std::vector<int32_t> tokens = request.tokens;
    for (int32_t count = between(1, 6); count > 0; --count) {
      tokens.push_back(one_in(4) ? between(0, FakeRunner::vocab_size - 1) : std::max(0, next_token(request, tokens)));
    }
    if (one_in(20)) tokens.back() = FakeRunner::poison_token;
    scheduler_.propose(id, {tokens.begin() + std::ssize(request.tokens), tokens.end()});
  }

  void end_search(SequenceId first) {
    for (SequenceId id = first; id < first + max_width && live_.erase(id) > 0; ++id) scheduler_.cancel(id);
  }

  // Once all of a search's beams have reported, any of them go on, with any tokens.
  void branch(SequenceId first) {
    std::vector<Request> beams;
    for (SequenceId id = first; id < first + max_width && live_.contains(id); ++id) beams.push_back(live_[id]);
    if (!std::ranges::all_of(beams, &Request::has_reported)) return;
    Request longer = beams[0];
    longer.tokens.push_back(0);
    if (is_full(longer)) {
      end_search(first);
      ++tally_["searches"];
      return;
    }
    const auto num_beams = static_cast<int32_t>(beams.size());
    for (int32_t beam = 0; beam < num_beams; ++beam) live_.erase(first + beam);
    std::vector<Continuation> next(one_in(8) ? 1 : beams[0].options.num_beams);
    for (size_t i = 0; i < next.size(); ++i) {
      next[i] = {.parent = between(0, num_beams - 1), .token = between(0, 2)};
      Request& child = live_[first + i] = beams[next[i].parent];
      child.tokens.push_back(next[i].token);
      child.has_reported = false;
    }
    scheduler_.branch(first, num_beams, next);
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
      const auto is_paused = [](const auto& each) { return each.second.is_paused; };
      ASSERT_TRUE(live_.empty() || std::ranges::any_of(live_, is_paused)) << "deadlock";
      return;
    }
    std::set<int32_t> busy_pages;
    for (const StepPlan& plan : in_flight_) {
      busy_pages.insert(plan.pages.begin(), plan.pages.end());
      for (const PageCopy& copy : plan.copies) busy_pages.insert(copy.from);
    }
    tally_["steps with freed pages"] += static_cast<int64_t>(busy_pages.erase(no_page));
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
      EXPECT_TRUE(slice.position >= slice.prefix_keys ||
                  (slice.position == 0 && slice.num_tokens >= slice.prefix_keys));
      tally_["long slices"] += slice.long_context;
      tally_["slices with a prefix"] += slice.prefix_keys > 0 ? 1 : 0;
      next_token += slice.num_tokens;
    }
    std::set<int32_t> written;
    for (const PageCopy& copy : plan.copies) EXPECT_TRUE(written.insert(copy.to).second);
    for (const PageCopy& copy : plan.copies) EXPECT_FALSE(written.contains(copy.from));
    EXPECT_LE(std::ssize(plan.samples), options_.limits.max_samples);
    for (const Draw& draw : scheduler_.planned_draws()) EXPECT_FALSE(live_[draw.id].is_paused);
    EXPECT_EQ(next_token, std::ssize(plan.tokens));
    EXPECT_LE(plan.num_top.size() + plan.prompt_scoring.from.size(), plan.tokens.size());
    tally_["copies"] += std::ssize(plan.copies);
    tally_["chunks"] += std::ssize(plan.slices) - std::ssize(scheduler_.planned_draws());
    tally_["pending tokens"] += std::ranges::count(plan.tokens, pending_token);
  }

  void check_scores(const SequenceEvent& event, const Request& request) {
    const SequenceOptions& options = request.options;
    const Slice kind = kind_of(request, request.tokens.size());
    ASSERT_EQ(event.scores.has_value(), options.num_top != unscored && options.max_tokens > 0);
    if (event.scores) {
      ASSERT_EQ(event.scores->logprob, FakeRunner::logprob(request.tokens, next_token(request, request.tokens), kind));
      ASSERT_EQ(event.scores->num_top, options.num_top);
      ++tally_["scores"];
    }
    if (options.wants_logits || (options.wants_prompt_logits && event.prompt)) {
      ASSERT_EQ(event.logits, std::vector{FakeRunner::logprob(request.tokens, 0, kind)});
    }
    ASSERT_EQ(std::ssize(event.candidates), options.num_candidates);
    for (const Candidate& each : event.candidates)
      ASSERT_EQ(each.score, FakeRunner::logprob(request.tokens, each.token, kind));
    ASSERT_EQ(event.prompt != nullptr, options.num_prompt_top != unscored && !request.has_begun);
    if (!event.prompt) return;
    ASSERT_EQ(std::ssize(event.prompt->scores), request.num_prompt_tokens - 1);
    ASSERT_EQ(event.prompt->logits.size(), options.wants_prompt_logits ? event.prompt->scores.size() : 0);
    for (int32_t i = 1; i < request.num_prompt_tokens; ++i) {
      const TokenScores& scores = event.prompt->scores[i - 1];
      const auto history = std::span(request.tokens).first(i);
      ASSERT_EQ(scores.logprob, FakeRunner::logprob(history, request.tokens[i], kind));
      if (options.wants_prompt_logits) {
        ASSERT_EQ(event.prompt->logits[i - 1], FakeRunner::logprob(history, 0, kind));
      }
      ASSERT_EQ(scores.num_top, options.num_prompt_top);
    }
    ++tally_["scored prompts"];
  }

  void check_event(const SequenceEvent& event) {
    ASSERT_TRUE(live_.contains(event.id)) << "an event after the end";
    Request& request = live_[event.id];
    const int32_t drawn = next_token(request, request.tokens);
    const bool has_token = request.options.max_tokens > 0 && !request.is_beam();
    ASSERT_EQ(event.token, has_token || drawn == non_finite_token ? drawn : no_token);
    if (drawn != non_finite_token) check_scores(event, request);
    if (request.is_beam() && drawn != non_finite_token) {
      ASSERT_FALSE(std::exchange(request.has_reported, true));
      request.has_begun = true;
      branch(request.first_choice);
      return;
    }
    tally_["accepted drafts"] += event.verdict == Verdict::accepted ? 1 : 0;
    tally_["rejected drafts"] += event.verdict == Verdict::rejected ? 1 : 0;
    tally_["later choices"] += request.first_choice != 0 && event.id != request.first_choice ? 1 : 0;
    request.has_begun = true;
    request.tokens.push_back(event.token);

    const auto output = std::span(request.tokens).subspan(request.num_prompt_tokens);
    const auto ends_output = [&](const std::vector<int32_t>& stop) {
      return std::ssize(output) >= std::max<int64_t>(std::ssize(stop), request.options.min_tokens) &&
             std::equal(stop.rbegin(), stop.rend(), output.rbegin());
    };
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
    } else if (std::ranges::any_of(request.options.stop_sequences, ends_output)) {
      expected = FinishReason::stop;
      ++tally_["stop sequences"];
    } else if (is_full(request)) {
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

  static constexpr int32_t max_width = 4;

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
  for (const char* what : {"preemptions",     "cached tokens",
                           "copies",          "chunks",
                           "cancellations",   "forks",
                           "truncations",     "errors",
                           "stops",           "lengths",
                           "scores",          "scored prompts",
                           "later choices",   "empty answers",
                           "stop sequences",  "pauses",
                           "searches",        "accepted drafts",
                           "rejected drafts", "steps with freed pages",
                           "long slices",     "slices with a prefix"}) {
    EXPECT_GT(tally[what], 1000) << what;
  }
  EXPECT_GT(tally["first choices cancelled early"], 100);
  EXPECT_EQ(tally["pending tokens"] > 0, GetParam() > 1);
}

INSTANTIATE_TEST_SUITE_P(PlansOutstanding, SchedulerProperty, testing::Values(1, 2, 4),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tessera
