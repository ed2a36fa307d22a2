#include "ranks/steps.h"

namespace tessera {

// In the types' own namespace, where the wire looks for them.
static void fields(auto& wire, StepPlan& plan) {
  auto& [copies, slices, samples, tokens, pages, num_top, candidate_offsets, wanted_logits, scoring] = plan;
  auto& [from, prompt_tokens, prompt_num_top, wanted_prompt_logits] = scoring;
  wire(copies, slices, samples, tokens, pages, num_top, candidate_offsets, wanted_logits, from, prompt_tokens,
       prompt_num_top, wanted_prompt_logits);
}

static void fields(auto& wire, RowEdits& edits) {
  auto& [rows, words] = edits;
  wire(rows, words);
}

static void fields(auto& wire, Judgement& judgement) {
  auto& [row, draft, threshold, logits] = judgement;
  wire(row, draft, threshold, logits);
}

static void fields(auto& wire, StepResult& result) {
  auto& [tokens, scores, prompt_scores, candidates, logits, prompt_logits] = result;
  wire(tokens, scores, prompt_scores, candidates, logits, prompt_logits);
}

namespace {

enum class Order : uint8_t { step, forward, sampling, stop };

int32_t first_of_last_stage(const World& world) { return world.size() - world.tp; }

StepResult finish_oldest(const RankRunner& own) {
  StepResult result = own.runner.wait();
  own.job.check();
  own.collectives.check();
  return result;
}

// A rank whose results nobody reads retires a step only to make room for another.
void start_forward(const RankRunner& own, const StepPlan& plan) {
  if (own.runner.num_outstanding() == Runner::max_outstanding) finish_oldest(own);
  own.runner.launch_forward(plan);
}

void finish_all(const RankRunner& own) {
  while (own.runner.num_outstanding() > 0) finish_oldest(own);
}

}  // namespace

Leader::~Leader() {
  if (num_outstanding_ > 0 || awaits_sampling_) own_.job.fail("rank 0 has stopped in the middle of a step.");
  try {
    guard([&] {
      give(pack(Order::stop), 1, own_.world.size());
      finish_all(own_);
      own_.job.all_gather({});
    });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has failed, and its other ranks have ended
  }
}

void Leader::launch(const StepPlan& plan) {
  guard([&] {
    give(pack(Order::step, plan), 1, own_.world.size());
    start_forward(own_, plan);
    own_.runner.launch_sampling(plan, {});
    ++num_outstanding_;
  });
}

// Only the last stage has a second half.
void Leader::launch_forward(const StepPlan& plan) {
  guard([&] {
    const World& world = own_.world;
    const int32_t first_sampling = std::max(1, first_of_last_stage(world));
    if (first_sampling > 1) give(pack(Order::step, plan), 1, first_sampling);
    give(pack(Order::forward, plan), first_sampling, world.size());
    awaits_sampling_ = true;
    start_forward(own_, plan);
  });
}

void Leader::launch_sampling(const StepPlan& plan, const RowEdits& edits, std::span<const Judgement> judgements) {
  guard([&] {
    give(pack(Order::sampling, edits, std::vector(judgements.begin(), judgements.end())),
         std::max(1, first_of_last_stage(own_.world)), own_.world.size());
    own_.runner.launch_sampling(plan, edits, judgements);
    awaits_sampling_ = false;
    ++num_outstanding_;
  });
}

StepResult Leader::wait() {
  StepResult result;
  guard([&] {
    const int32_t reporter = first_of_last_stage(own_.world);
    result = reporter == 0 ? finish_oldest(own_) : unpack<StepResult>(own_.job.receive(reporter, Channel::results));
    --num_outstanding_;
  });
  return result;
}

// What is thrown is the job's first failure, of which this one may be only a consequence.
void Leader::guard(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    own_.job.fail(error.what());
    own_.job.check();
  }
}

void Leader::give(const Message& order, int32_t first_rank, int32_t end_rank) {
  for (int32_t rank = first_rank; rank < end_rank; ++rank) own_.job.send(rank, Channel::orders, order);
}

void follow_steps(const RankRunner& own) {
  StepPlan plan;
  while (true) {
    const Message message = own.job.receive(0, Channel::orders);
    WireReader read(message);
    Order order{};
    read(order);
    if (order == Order::stop) break;
    RowEdits edits;
    std::vector<Judgement> judgements;
    if (order == Order::sampling) {
      read(edits, judgements);
    } else {
      read(plan);
      start_forward(own, plan);
    }
    if (order == Order::forward) continue;
    own.runner.launch_sampling(plan, edits, judgements);
    if (own.world.rank == first_of_last_stage(own.world)) own.job.send(0, Channel::results, pack(finish_oldest(own)));
  }
  finish_all(own);
  own.job.all_gather({});
}

}  // namespace tessera
