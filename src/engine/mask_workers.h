// Threads that follow constraints and make their masks, so that a slow grammar holds up only its own request.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/arrival.h"

namespace tessera {

struct MaskJob {
  SequenceId id = 0;
  std::shared_ptr<TokenConstraint> constraint;
  std::vector<int32_t> tokens;
  // Drafts are taken back, and each that is allowed gets the mask that follows it. Other tokens stay, and get one mask
  // for what follows them all.
  bool are_drafts = false;
  bool wants_masks = true;

  // The outcome.
  int32_t num_accepted = 0;
  bool is_finished = false;  // after those
  std::vector<uint32_t> masks;
  std::optional<std::string> error;
};

// A request's jobs run one at a time, in the order given: so it keeps at most one thread from the others.
class MaskWorkers {
 public:
  // `on_done` is called on a worker, when a job comes to an empty list of finished ones.
  MaskWorkers(int32_t num_mask_words, std::function<void()> on_done);
  // Waits for the jobs that have begun.
  ~MaskWorkers();

  void post(std::list<MaskJob> jobs);
  // Forgets the sequence's jobs that have not begun.
  void withdraw(SequenceId id);
  // The finished jobs, in order. If there are none, it waits for one until the deadline.
  std::list<MaskJob> take(std::chrono::steady_clock::time_point deadline);

 private:
  void work();
  std::list<MaskJob>::iterator next_job();

  const int32_t num_mask_words_;
  const std::function<void()> on_done_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::list<MaskJob> waiting_;
  std::list<MaskJob> running_;
  std::list<MaskJob> done_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;  // started with the first job
};

}  // namespace tessera
