// Jobs move from list to list under one lock, and run outside it.
#include "engine/mask_workers.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace tessera {
namespace {

// More than the cores of a small machine, so that a few slow grammars leave threads for the rest.
unsigned num_threads() { return std::clamp(std::thread::hardware_concurrency() / 2, 8u, 16u); }

void add_mask(MaskJob& job, int32_t num_words) {
  job.masks.resize(job.masks.size() + num_words);
  job.constraint->fill_mask(std::span(job.masks).last(num_words));
}

void follow(MaskJob& job, int32_t num_words) {
  for (const int32_t token : job.tokens) {
    // A forbidden token is drawn only when all are.
    if (!job.constraint->accept(token)) fail("none of the model's tokens can continue it. Loosen the format.");
    ++job.num_accepted;
    job.is_finished = job.constraint->is_finished();
    if (job.is_finished) return;
  }
  if (job.wants_masks) add_mask(job, num_words);
}

void look_ahead(MaskJob& job, int32_t num_words) {
  TokenConstraint& constraint = *job.constraint;
  for (const int32_t draft : job.tokens) {
    if (constraint.is_finished() || !constraint.accept(draft)) break;
    ++job.num_accepted;
    if (!constraint.is_finished()) add_mask(job, num_words);
  }
  if (job.num_accepted > 0) constraint.rollback(job.num_accepted);
}

}  // namespace

MaskWorkers::MaskWorkers(int32_t num_mask_words, std::function<void()> on_done)
    : num_mask_words_(num_mask_words), on_done_(std::move(on_done)) {}

MaskWorkers::~MaskWorkers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void MaskWorkers::post(std::list<MaskJob> jobs) {
  if (jobs.empty()) return;
  while (threads_.size() < num_threads()) threads_.emplace_back([this] { work(); });
  const size_t count = std::min(jobs.size(), threads_.size());
  {
    const std::lock_guard lock(mutex_);
    waiting_.splice(waiting_.end(), jobs);
  }
  for (size_t i = 0; i < count; ++i) posted_.notify_one();
}

void MaskWorkers::withdraw(SequenceId id) {
  const std::lock_guard lock(mutex_);
  waiting_.remove_if([&](const MaskJob& job) { return job.id == id; });
}

std::list<MaskJob> MaskWorkers::take(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  if (std::chrono::steady_clock::now() < deadline)
    finished_.wait_until(lock, deadline, [this] { return !done_.empty(); });
  return std::exchange(done_, {});
}

std::list<MaskJob>::iterator MaskWorkers::next_job() {
  return std::ranges::find_if(waiting_, [this](const MaskJob& job) {
    return std::ranges::none_of(running_,
                                [&](const MaskJob& each) { return request_of(each.id) == request_of(job.id); });
  });
}

void MaskWorkers::work() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto job = next_job();
    if (job == waiting_.end()) {
      posted_.wait(lock);
      continue;
    }
    running_.splice(running_.end(), waiting_, job);
    if (!waiting_.empty()) posted_.notify_one();
    lock.unlock();
    try {
      (job->are_drafts ? look_ahead : follow)(*job, num_mask_words_);
    } catch (const std::exception& error) {
      job->error = format_text("the answer cannot keep to its format: {}", error.what());
    }
    lock.lock();
    done_.splice(done_.end(), running_, job);
    if (done_.size() > 1) continue;
    lock.unlock();
    finished_.notify_one();
    on_done_();
    lock.lock();
  }
}

}  // namespace tessera
