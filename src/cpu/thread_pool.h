// Runs numbered tasks on the calling thread and its workers. Workers spin briefly between jobs, then sleep. A job waits
// only for threads that took one of its tasks, so a worker that has no core to run on delays nobody.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tessera::cpu {

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `task(index, thread)` for each index below `num_tasks`, starting them in order, and returns when all are
  // done. `thread` is below num_threads(). Tasks must not throw.
  template <class Task>
  void run(int64_t num_tasks, const Task& task) {
    run_job({num_tasks, &task, [](const void* erased, int64_t index, int thread) {
               (*static_cast<const Task*>(erased))(index, thread);
             }});
  }

 private:
  struct Job {
    int64_t num_tasks = 0;
    const void* task = nullptr;
    void (*call)(const void* task, int64_t index, int thread) = nullptr;
  };

  // Where threads wait for a condition on sequentially consistent atomics. Whoever makes it true calls `wake`.
  class Signal {
   public:
    // May return before the condition holds.
    template <class Condition>
    void await(const Condition& condition);
    void wake();

   private:
    std::atomic<int> num_sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable woken_;
  };

  void run_job(const Job& job);
  void take_tasks(int thread);
  void work(int thread);
  void stop();

  Job job_;  // a worker may read it only while it holds an unfinished task
  alignas(64) std::atomic<int64_t> num_unclaimed_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int64_t> num_unfinished_ = 0;
  alignas(64) Signal started_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

}  // namespace tessera::cpu
