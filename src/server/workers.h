// Threads for work that would hold up the server's own.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "server/http.h"

namespace tessera::server {

// A result to come. Work that has not begun when its task is dropped is never done.
template <class Result>
class Task {
 public:
  bool pending() const { return work_ != nullptr; }
  bool ready() const { return pending() && result_.wait_for(Clock::duration::zero()) == std::future_status::ready; }

  // Once it is ready. Throws what the work threw.
  Result take() {
    work_.reset();
    return result_.get();
  }

 private:
  friend class Workers;

  std::shared_ptr<std::packaged_task<Result()>> work_;
  std::future<Result> result_;
};

// First come, first served.
class Workers {
 public:
  explicit Workers(unsigned num_threads) {
    while (threads_.size() < num_threads) threads_.emplace_back([this](const std::stop_token& stop) { run(stop); });
  }

  // `wake` is called when the task is ready.
  template <class Work, class Result = std::invoke_result_t<Work>>
  Task<Result> start(Work work, const Wake& wake) {
    Task<Result> task;
    task.work_ = std::make_shared<std::packaged_task<Result()>>(std::move(work));
    task.result_ = task.work_->get_future();
    {
      const std::scoped_lock lock(mutex_);
      jobs_.emplace_back([weak = std::weak_ptr(task.work_), wake] {
        if (const auto wanted = weak.lock()) (*wanted)();
        wake();
      });
    }
    changed_.notify_one();
    return task;
  }

 private:
  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return !jobs_.empty(); })) {
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::jthread> threads_;  // last, so that they stop first
};

}  // namespace tessera::server
