#include "cpu/thread_pool.h"

#include <chrono>
#include <system_error>

#include "base/format.h"

namespace tessera::cpu {
namespace {

// Most gaps between a step's operations are shorter than the first; the second bridges the gap between steps. Between
// the two a waiting thread offers its core to any other that wants it.
constexpr std::chrono::microseconds yield_after{20};
constexpr std::chrono::microseconds sleep_after{500};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::await(const Condition& condition) {
  const auto start = std::chrono::steady_clock::now();
  while (!condition()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < yield_after) {
      relax();
    } else if (waited < sleep_after) {
      std::this_thread::yield();
    } else {
      // One wake-up is enough: even if others have taken all the work, more is likely to follow, so spin again.
      std::unique_lock lock(mutex_);
      ++num_sleepers_;
      if (!condition()) woken_.wait(lock);
      --num_sleepers_;
      return;
    }
  }
}

void ThreadPool::Signal::wake() {
  if (num_sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  woken_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) workers_.emplace_back(&ThreadPool::work, this, thread);
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}. Pass a lower --threads.", num_threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.wake();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(const Job& job) {
  if (job.num_tasks == 1) return job.call(job.task, 0, 0);
  job_ = job;
  num_unfinished_ = job.num_tasks;
  num_unclaimed_ = job.num_tasks;
  started_.wake();
  take_tasks(0);
  while (num_unfinished_ > 0) finished_.await([&] { return num_unfinished_ == 0; });
}

void ThreadPool::take_tasks(int thread) {
  int64_t num_done = 0;
  for (int64_t unclaimed = num_unclaimed_; unclaimed > 0;) {
    if (!num_unclaimed_.compare_exchange_weak(unclaimed, unclaimed - 1)) continue;
    job_.call(job_.task, job_.num_tasks - unclaimed, thread);
    ++num_done;
    unclaimed = num_unclaimed_;
  }
  if (num_done > 0 && num_unfinished_.fetch_sub(num_done) == num_done) finished_.wake();
}

void ThreadPool::work(int thread) {
  while (!stopping_) {
    started_.await([&] { return num_unclaimed_ > 0 || stopping_; });
    take_tasks(thread);
  }
}

}  // namespace tessera::cpu
