// The promises of the scheduler and its page pool that tokens alone do not show.
#include "schedule/scheduler.h"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "schedule/fake_runner.h"

namespace tessera {
namespace {

using Tokens = std::vector<int32_t>;

Tokens counting(int32_t count, int32_t first = 0) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Tokens alone(Tokens history, int32_t count, const SampleRow& sampling = {}) {
  for (int32_t i = 0; i < count; ++i) history.push_back(FakeRunner::next_token(history, sampling));
  return {history.end() - count, history.end()};
}

SchedulerOptions pages_of_four(int32_t num_pages = 16, int32_t max_tokens = 32, int32_t max_slices = 4) {
  return {.limits = {.max_tokens = max_tokens, .max_slices = max_slices, .max_context = 24, .max_samples = 8},
          .layout = {.page_size = 4},
          .num_pages = num_pages};
}

struct Rig {
  explicit Rig(const SchedulerOptions& options = pages_of_four()) : scheduler(options), runner(options) {}

  StepPlan launch() {
    StepPlan plan = scheduler.plan();
    if (!plan.empty()) results.push_back(runner.run(plan));
    return plan;
  }

  void retire() {
    for (const SequenceEvent& event : scheduler.commit(results.front())) {
      output[event.id].push_back(event.token);
      last[event.id] = event;
    }
    results.pop_front();
  }

  // With two plans outstanding.
  void drain() {
    for (launch(); !results.empty(); launch()) {
      if (results.size() < 2) launch();
      retire();
    }
  }

  int32_t cached_tokens_of(const Tokens& prompt, const std::string& salt = "") {
    scheduler.add(++next_id, prompt, {.max_tokens = 1, .cache_salt = salt});
    drain();
    EXPECT_EQ(output[next_id], alone(prompt, 1));
    return last[next_id].num_cached_tokens;
  }

  Scheduler scheduler;
  FakeRunner runner;
  std::deque<StepResult> results;
  std::map<SequenceId, Tokens> output;
  std::map<SequenceId, SequenceEvent> last;
  SequenceId next_id = 100;
};

TEST(Scheduler, APipelineHasAStepInEachStageOverDisjointSequences) {
  SchedulerOptions options = pages_of_four(32, 32, 6);
  options.num_stages = 3;
  Rig rig(options);
  for (SequenceId id = 0; id < 6; ++id) rig.scheduler.add(id, {static_cast<int32_t>(id), 7}, {.max_tokens = 5});
  for (int round = 0; round < 5; ++round) {
    std::set<int32_t> rows;
    for (int stage = 0; stage < 3; ++stage) {
      if (round > 0) rig.retire();
      const StepPlan plan = rig.launch();
      EXPECT_EQ(plan.slices.size(), 2u);
      EXPECT_EQ(std::ranges::count(plan.tokens, pending_token), 0);
      for (const Slice& slice : plan.slices) rows.insert(slice.row);
    }
    EXPECT_EQ(rows.size(), 6u);
    EXPECT_TRUE(rig.launch().empty());
  }
  while (!rig.results.empty()) rig.retire();
  for (SequenceId id = 0; id < 6; ++id) EXPECT_EQ(rig.output[id], alone({static_cast<int32_t>(id), 7}, 5));
}

TEST(Scheduler, DecodesGoFirstAndAPromptIsChunkedIntoWhatIsLeft) {
  Rig rig(pages_of_four(16, 8));
  rig.scheduler.add(1, counting(2), {});
  rig.launch();
  rig.scheduler.add(2, counting(10, 5), {});
  const StepPlan second = rig.launch();
  EXPECT_EQ(second.tokens, (Tokens{pending_token, 5, 6, 7, 8, 9, 10, 11}));
  EXPECT_EQ(second.samples.size(), 1);
  const StepPlan third = rig.launch();
  EXPECT_EQ(third.tokens, (Tokens{pending_token, 12, 13, 14}));
  EXPECT_EQ(third.samples.size(), 2);
  EXPECT_EQ(rig.scheduler.num_planned_decodes(), 1);
}

TEST(Scheduler, NoStepIsPlannedPastMaxTokensOrTheContext) {
  Rig rig;
  rig.scheduler.add(1, counting(5), {.max_tokens = 3});
  rig.scheduler.add(2, counting(22), {});
  rig.drain();
  EXPECT_EQ(rig.output[1], alone(counting(5), 3));
  EXPECT_EQ(rig.output[2], alone(counting(22), 2));
  EXPECT_EQ(rig.last[2].finish, FinishReason::length);
  EXPECT_EQ(rig.scheduler.counters().num_computed_tokens, (5 + 2) + (22 + 1));
}

TEST(Scheduler, StopSeenLateDropsTheExtraToken) {
  Rig rig;
  const Tokens first = alone(counting(5), 1);
  rig.scheduler.add(1, counting(5), {.stop_tokens = first});
  rig.drain();
  EXPECT_EQ(rig.scheduler.counters().num_steps, 2);
  EXPECT_EQ(rig.output[1], first);
  EXPECT_EQ(rig.last[1].finish, FinishReason::stop);
}

TEST(Scheduler, RowAndPagesAreKeptUntilTheLastStepThatUsesThemRetires) {
  Rig rig(pages_of_four(16, 32, 1));
  rig.scheduler.add(1, counting(6), {});
  rig.scheduler.add(2, counting(3), {});
  rig.launch();
  rig.launch();
  EXPECT_TRUE(rig.scheduler.cancel(1));
  EXPECT_FALSE(rig.scheduler.cancel(1));
  rig.retire();
  EXPECT_EQ(rig.scheduler.num_used_pages(), 2);
  EXPECT_TRUE(rig.launch().empty());
  rig.retire();
  EXPECT_EQ(rig.scheduler.num_used_pages(), 0);
  EXPECT_EQ(rig.launch().tokens, counting(3));
  EXPECT_FALSE(rig.output.contains(1));
}

TEST(Scheduler, PreemptedRequestResumesWithTheSameTokens) {
  Rig rig(pages_of_four(6));
  rig.scheduler.add(1, counting(4), {.max_tokens = 18});
  rig.scheduler.add(2, counting(4, 7), {.max_tokens = 18});
  rig.drain();
  EXPECT_EQ(rig.scheduler.counters().num_preemptions, 1);
  EXPECT_EQ(rig.output[1], alone(counting(4), 18));
  EXPECT_EQ(rig.output[2], alone(counting(4, 7), 18));
  EXPECT_EQ(rig.last[2].num_cached_tokens, 0);
}

// The second needs its third page in the step after the first one's last.
TEST(Scheduler, NobodyIsPreemptedForPagesThatAnEndingSequenceIsAboutToReturn) {
  Rig rig(pages_of_four(6));
  rig.scheduler.add(1, counting(4), {.max_tokens = 5});
  rig.scheduler.add(2, counting(4, 7), {.max_tokens = 8});
  rig.scheduler.add(3, counting(1), {.max_tokens = 8});
  rig.drain();
  EXPECT_EQ(rig.scheduler.counters().num_preemptions, 0);
  EXPECT_EQ(rig.output[2], alone(counting(4, 7), 8));
}

TEST(Scheduler, CacheOfJustTheRightSizeRunsTheWholeBatchTogether) {
  Rig rig(pages_of_four(12));
  for (int32_t id = 0; id < 4; ++id) rig.scheduler.add(id, counting(6, id), {.max_tokens = 7});
  rig.drain();
  EXPECT_EQ(rig.scheduler.counters().num_steps, 7);
}

TEST(Scheduler, ForkSharesFullPagesAndCopiesThePartFilledOne) {
  Rig rig;
  rig.scheduler.add(1, counting(10), {.max_tokens = 4});
  rig.launch();
  rig.retire();
  rig.scheduler.fork(1, 2, {.choice = 1});
  EXPECT_EQ(rig.scheduler.num_used_pages(), 3);
  const StepPlan plan = rig.launch();
  EXPECT_EQ(plan.tokens.size(), 2);
  EXPECT_EQ(plan.copies.size(), 1);
  EXPECT_EQ(plan.pages[1], plan.pages[4]);
  EXPECT_NE(plan.pages[2], plan.pages[5]);
  rig.drain();
  Tokens history = counting(10);
  history.push_back(rig.output[1].front());
  EXPECT_EQ(rig.output[1], alone(counting(10), 4));
  EXPECT_EQ(rig.output[2], alone(history, 3, {.choice = 1}));
}

TEST(Scheduler, DraftsAreCheckedInOneStepAndNothingFollowsAStopToken) {
  const Tokens answer = alone(counting(5), 4);
  Rig rig;
  rig.scheduler.add(1, counting(5), {.max_tokens = 4, .stop_tokens = {answer[1]}});
  rig.scheduler.propose(1, answer);
  EXPECT_EQ(rig.launch().samples.size(), 4) << "the last draft could only be followed by a fifth token";
  EXPECT_TRUE(rig.launch().empty());
  rig.retire();
  EXPECT_EQ(rig.output[1], (Tokens{answer[0], answer[1]}));
  EXPECT_EQ(rig.last[1].finish, FinishReason::stop);
  EXPECT_EQ(rig.scheduler.counters().num_generated_tokens, 2);
}

TEST(Scheduler, BeamsCopyAPageOnlyForAParentsSecondAndLaterChildren) {
  Rig rig;
  rig.scheduler.add(1, counting(5), {.num_candidates = 8, .num_beams = 4});
  const auto num_copies_after = [&](int32_t num_beams, const Tokens& parents) {
    rig.retire();
    std::vector<Continuation> next;
    for (const int32_t parent : parents) next.push_back({parent, static_cast<int32_t>(next.size())});
    rig.scheduler.branch(1, num_beams, next);
    const StepPlan plan = rig.launch();
    EXPECT_TRUE(std::ranges::is_permutation(plan.tokens, counting(4)));
    return plan.copies.size();
  };
  rig.launch();
  EXPECT_EQ(num_copies_after(1, {0, 0, 0, 0}), 3);
  EXPECT_EQ(num_copies_after(4, {3, 1, 0, 2}), 0);
  EXPECT_EQ(num_copies_after(4, {2, 2, 0, 1}), 1);
  EXPECT_EQ(num_copies_after(4, {1, 1, 1, 1}), 0) << "their pages are full";
  EXPECT_EQ(rig.scheduler.num_used_pages(), 2 + 4);
}

TEST(Scheduler, SearchWaitsUntilThereAreRowsForAllItsBeams) {
  Rig rig;
  for (const SequenceId id : {10, 20}) rig.scheduler.add(id, counting(2), {.num_candidates = 6, .num_beams = 3});
  EXPECT_EQ(rig.launch().slices.size(), 1);
}

TEST(Scheduler, WindowKeepsMemoryFlatPastTheSizeOfTheCache) {
  SchedulerOptions options = pages_of_four(3);
  options.limits.max_context = 500;
  options.layout.windows = {8};
  Rig rig(options);
  rig.scheduler.add(1, Tokens(100, 7), {.max_tokens = 300});
  rig.drain();
  EXPECT_EQ(rig.output[1], alone(Tokens(100, 7), 300));
  EXPECT_EQ(rig.scheduler.counters().num_computed_tokens, 399);
}

TEST(Scheduler, SequenceThatOutgrowsTheShortContextIsComputedAgainOnce) {
  SchedulerOptions options = pages_of_four();
  options.short_context = 10;
  Rig rig(options);
  rig.scheduler.add(1, counting(9), {.max_tokens = 5});
  rig.drain();
  Tokens history = counting(9);
  for (const int32_t token : rig.output[1]) {
    EXPECT_EQ(token, FakeRunner::next_token(history, {}, {.long_context = history.size() > 10 ? 1 : 0}));
    history.push_back(token);
  }
  EXPECT_EQ(rig.scheduler.counters().num_computed_tokens, 10 + 13);
}

TEST(PrefixCache, HitNeedsOnlyTheWindowOfASlidingGroup) {
  SchedulerOptions options = pages_of_four(12, 4);
  options.layout.windows = {0, 4};
  Rig rig(options);
  EXPECT_EQ(rig.cached_tokens_of(counting(17)), 0);
  EXPECT_EQ(rig.cached_tokens_of(counting(20)), 16);
  EXPECT_EQ(rig.cached_tokens_of(counting(10)), 0)
      << "the sliding group freed these pages before they were vouched for";
  EXPECT_EQ(rig.cached_tokens_of(counting(10)), 8);
}

TEST(PrefixCache, WhollyCachedPromptStillComputesItsLastToken) {
  Rig rig;
  EXPECT_EQ(rig.cached_tokens_of(counting(12)), 0);
  EXPECT_EQ(rig.cached_tokens_of(counting(12)), 8);
  EXPECT_EQ(rig.cached_tokens_of(counting(13)), 12);
}

TEST(PrefixCache, GeneratedTokensAreCachedForTheNextTurn) {
  Rig rig;
  rig.scheduler.add(1, counting(3), {.max_tokens = 10});
  rig.drain();
  Tokens conversation = counting(3);
  conversation.insert(conversation.end(), rig.output[1].begin(), rig.output[1].end());
  EXPECT_EQ(rig.cached_tokens_of(conversation), 12);
}

TEST(PrefixCache, PagesRewrittenAfterATruncationAreCachedByTheirNewTokens) {
  Rig rig;
  rig.scheduler.add(1, counting(2), {.max_tokens = 11});
  for (int i = 0; i < 8; ++i) {
    rig.launch();
    rig.retire();
  }
  rig.scheduler.fork(1, 2, {.choice = 1});
  rig.scheduler.cancel(1);
  rig.scheduler.truncate(2, 2);
  rig.drain();
  ASSERT_EQ(rig.output[2], alone(counting(2), 11, {.choice = 1}));
  Tokens rewritten = counting(2);
  rewritten.insert(rewritten.end(), rig.output[2].begin(), rig.output[2].end());
  EXPECT_EQ(rig.cached_tokens_of(rewritten), 12);
}

TEST(PrefixCache, SaltsKeepRequestsApartEvenIfHashesCollide) {
  for (const uint64_t hash_mask : {~uint64_t{0}, uint64_t{0}}) {
    SchedulerOptions options = pages_of_four();
    options.hash_mask = hash_mask;
    Rig rig(options);
    EXPECT_EQ(rig.cached_tokens_of(counting(5), "a"), 0);
    EXPECT_EQ(rig.cached_tokens_of(counting(5), "a"), 4);
    EXPECT_EQ(rig.cached_tokens_of(counting(5), "b"), 0);
    EXPECT_EQ(rig.cached_tokens_of(counting(5)), 0);
  }
}

TEST(PrefixCache, SameTokensAfterAnotherPrefixAreNoHitEvenIfHashesCollide) {
  SchedulerOptions options = pages_of_four();
  options.hash_mask = 0;
  Rig rig(options);
  rig.cached_tokens_of(counting(9));
  EXPECT_EQ(rig.cached_tokens_of(counting(5, 4)), 0);
}

TEST(PrefixCache, CanBeTurnedOff) {
  SchedulerOptions options = pages_of_four();
  options.prefix_cache = false;
  Rig rig(options);
  rig.cached_tokens_of(counting(13));
  EXPECT_EQ(rig.cached_tokens_of(counting(13)), 0);
}

TEST(PrefixCache, EvictsTheLongestIdleSequenceFromItsEnd) {
  Rig rig(pages_of_four(6));
  rig.cached_tokens_of(counting(9));
  rig.cached_tokens_of(counting(9, 1));
  EXPECT_EQ(rig.cached_tokens_of(counting(9)), 8);
  rig.cached_tokens_of(counting(9, 2));  // takes the two free pages and one more
  EXPECT_EQ(rig.cached_tokens_of(counting(9)), 8);
  EXPECT_EQ(rig.cached_tokens_of(counting(9, 1)), 4);
}

TEST(PrefixCache, NonFiniteLogitsFailOneRequestAndLeaveNoPages) {
  Rig rig(pages_of_four(16, 10));
  Tokens poisoned = counting(14);
  poisoned[9] = FakeRunner::poison_token;  // spoils the first chunk, which samples nothing
  rig.scheduler.add(1, poisoned, {});
  rig.scheduler.add(2, counting(9), {.max_tokens = 4});
  rig.drain();
  EXPECT_EQ(rig.output[1], Tokens{non_finite_token});
  EXPECT_EQ(rig.last[1].finish, FinishReason::error);
  EXPECT_EQ(rig.output[2], alone(counting(9), 4));
  EXPECT_EQ(rig.cached_tokens_of(counting(9)), 8);
}

TEST(Scheduler, NanThatAWindowHidFromOneRequestFailsNoOther) {
  SchedulerOptions options = pages_of_four();
  options.layout.windows = {0, 4};
  Rig rig(options);
  Tokens poisoned = counting(20);
  poisoned[9] = FakeRunner::poison_token;
  rig.scheduler.add(1, poisoned, {.max_tokens = 1});
  rig.launch();
  rig.results.front().tokens = {0};  // the toy model, unlike a real one, never forgets a NaN
  rig.drain();
  for (int i = 0; i < 2; ++i) {
    const int64_t before = rig.scheduler.counters().num_computed_tokens;
    rig.cached_tokens_of(counting(9));
    EXPECT_EQ(rig.scheduler.counters().num_computed_tokens - before, i == 0 ? 1 + 9 : 1);
  }
  EXPECT_EQ(rig.scheduler.num_used_pages(), 0);
}

}  // namespace
}  // namespace tessera
