// The processes that run a model together: messages between them, and the watch that notices a lost one.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ranks/launcher.h"
#include "ranks/mpi.h"
#include "ranks/wire.h"

namespace tessera {

// Between two ranks, each channel keeps its own order.
enum class Channel : int32_t { setup, orders, results, tensors, watch };

struct Transfer {
  int32_t peer = 0;
  std::span<std::byte> bytes;
};

// MPI can be initialized once, so a process has at most one job, which lasts until rank 0 exits. A wait soon gives its
// core away, and throws an Error once the job has failed. After that every rank but 0 ends its process.
class Job {
 public:
  // Starts the ranks, unless a launcher or an earlier call has. A rank above 0 passes no size.
  static Job& join(std::optional<int32_t> size);

  int32_t rank() const { return mpi_.rank(); }
  int32_t size() const { return mpi_.size(); }
  const std::string& machine_of(int32_t rank) const { return members_[rank].machine; }
  // "rank 1 (on alpha)"
  std::string describe(int32_t rank) const;

  // Does not wait for the receiver, unless megabytes are queued for it.
  void send(int32_t to, Channel channel, std::span<const std::byte> message);
  Message receive(int32_t from, Channel channel);
  // Each rank of the group gives a message, and gets those of all.
  std::vector<Message> all_gather(std::span<const int32_t> group, const Message& own);
  std::vector<Message> all_gather(const Message& own);
  // Moves tensors, whose sizes both sides know, without copying them.
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives);

  // Throws the job's failure, if it has one. It never waits, though a call of MPI may when a connection breaks.
  void check() const;
  // Ends the job, unless it has failed already. No wait of the calling thread may be open.
  void fail(const std::string& reason);
  // Rank 0's listener is called once, on the watch's thread, after the job fails. When this returns, the one before is
  // no longer running.
  void listen(std::function<void(const std::string&)> listener);

  // Held by the engine that uses the ranks.
  std::atomic_flag is_taken;

 private:
  // Open MPI sends a message of this size at once, whether or not its receiver is waiting.
  static constexpr size_t piece_bytes = 3968;
  using Piece = std::array<std::byte, piece_bytes>;

  enum class Signal : uint8_t { alive, failed, abort, finish };

  struct Member {
    std::string machine;
    // The rest is for the ranks that this one watches: rank 0 watches all others, and they watch it.
    std::optional<Descriptor> process;  // readable once it has ended; only where its id is visible
    std::unique_ptr<Piece> inbox;
    Mpi::Request listening = nullptr;
    Mpi::Request beating = nullptr;
    int32_t num_silent_ticks = 0;
  };

  Job(std::unique_ptr<Launcher> launcher, int32_t size);

  void introduce();
  bool is_complete(Mpi::Request& request);
  void wait(std::span<Mpi::Request> requests);
  std::unique_lock<std::mutex> lock_checked() const;

  // The watch. All but the first two are called with the lock held.
  void watch();
  void leave();
  void look_at(int32_t peer);
  void obey(int32_t peer, Signal signal, const std::string& text);
  void signal(int32_t peer, Signal signal, const std::string& text = {});
  void record_failure(const std::string& reason, std::optional<int32_t> lost = {});

  const pid_t process_;
  std::unique_ptr<Launcher> launcher_;  // null unless this process started the others

  mutable std::mutex mutex_;  // of MPI, and of what follows
  std::condition_variable changed_;
  Mpi mpi_;
  std::vector<Member> members_;
  std::optional<std::string> failure_;    // once it is set, nothing calls MPI: abandoned requests point at freed memory
  std::atomic<bool> has_failed_ = false;  // `failure_` may then be read without the lock
  bool is_leaving_ = false;
  bool has_left_ = false;

  std::mutex listener_mutex_;
  std::function<void(const std::string&)> listener_;
};

}  // namespace tessera
