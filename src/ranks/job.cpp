// Every call of MPI returns at once, so that a wait can sleep, and can end when a rank is lost.
#include "ranks/job.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "base/format.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A wait spins this long, and then sleeps for a small share of the time that it has waited.
constexpr auto spin_time = 300us;
constexpr int sleep_divisor = 32;
constexpr auto longest_sleep = 10ms;
// A wait spins again after each of these, so a large tensor is not slowed by sleep.
constexpr size_t tensor_piece_bytes = 128 << 10;

// Silence is counted in ticks, so a rank that was itself suspended blames nobody.
constexpr auto tick = 100ms;
constexpr int32_t max_silent_ticks = 45;
constexpr auto time_to_leave = 5s;

constexpr int32_t tag_of(Channel channel) { return static_cast<int32_t>(channel); }

struct Introduction {
  std::string machine;
  std::string process_ids;  // names the space in which the next means something
  pid_t process = 0;
};

void fields(auto& wire, Introduction& rank) { wire(rank.machine, rank.process_ids, rank.process); }

bool has_ended(const std::optional<Descriptor>& process) {
  pollfd entry{.fd = process ? process->number() : -1, .events = POLLIN};
  return poll(&entry, 1, 0) > 0;
}

}  // namespace

Job& Job::join(std::optional<int32_t> size) {
  // Never destroyed: its watch runs for as long as the process.
  static Job* const job = [&] {
    Job* made = new Job(launched_rank() ? nullptr : std::make_unique<Launcher>(), size.value_or(0));
    if (made->rank() > 0) return made;
    std::atexit([] { join({}).leave(); });
    std::at_quick_exit([] { join({}).leave(); });
    return made;
  }();
  if (!size || *size == job->size()) return *job;
  if (job->launcher_) {
    tessera::fail(
        "--tp and --pp ask for {} ranks, but this process has started {} and cannot start others. Use a new process.",
        *size, job->size());
  }
  tessera::fail("--tp and --pp ask for {0} ranks, but {1} were launched. Launch {0}, or change the flags.", *size,
                job->size());
}

Job::Job(std::unique_ptr<Launcher> launcher, int32_t size)
    : process_(getpid()), launcher_(std::move(launcher)), mpi_(launcher_ ? launcher_->mpirun() : "") {
  if (launcher_) {
    launcher_->start(size);
    const std::jthread guard = launcher_->guard_start(size);
    mpi_.initialize();
    launcher_->restore_environment();
  } else {
    mpi_.initialize();
  }
  members_ = std::vector<Member>(mpi_.size());
  for (int32_t peer = 0; peer < mpi_.size(); ++peer) {
    if ((peer == 0) != (rank() == 0)) members_[peer].inbox = std::make_unique<Piece>();
  }
  std::thread([this] { watch(); }).detach();
  try {
    introduce();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has failed, which its first use reports
  }
}

void Job::introduce() {
  char machine[HOST_NAME_MAX + 1] = {};
  gethostname(machine, HOST_NAME_MAX);
  std::error_code unknown;
  const Introduction own{machine, std::filesystem::read_symlink("/proc/self/ns/pid", unknown), process_};
  const std::vector<Message> all = all_gather(pack(own));
  const std::lock_guard lock(mutex_);
  for (int32_t peer = 0; peer < size(); ++peer) {
    const auto other = unpack<Introduction>(all[peer]);
    members_[peer].machine = other.machine;
    if (!members_[peer].inbox || unknown || other.machine != own.machine || other.process_ids != own.process_ids)
      continue;
    if (const long process = syscall(SYS_pidfd_open, other.process, 0); process >= 0)
      members_[peer].process.emplace(process);
  }
}

std::string Job::describe(int32_t rank) const { return format_text("rank {} (on {})", rank, machine_of(rank)); }

// The first piece begins with the size of the whole.
void Job::send(int32_t to, Channel channel, std::span<const std::byte> message) {
  Message first = pack(message.size());
  const size_t in_first = std::min(message.size(), piece_bytes - first.size());
  first.insert(first.end(), message.begin(), message.begin() + in_first);
  std::vector<Mpi::Request> requests;
  {
    const auto lock = lock_checked();
    requests.push_back(mpi_.send(to, tag_of(channel), first));
    for (size_t done = in_first; done < message.size(); done += piece_bytes) {
      requests.push_back(
          mpi_.send(to, tag_of(channel), message.subspan(done, std::min(piece_bytes, message.size() - done))));
    }
  }
  wait(requests);
}

Message Job::receive(int32_t from, Channel channel) {
  const auto take = [&](std::span<std::byte> room) {
    std::vector<Mpi::Request> requests;
    for (const auto lock = lock_checked(); !room.empty(); room = room.subspan(std::min(piece_bytes, room.size()))) {
      requests.push_back(mpi_.receive(from, tag_of(channel), room.first(std::min(piece_bytes, room.size()))));
    }
    wait(requests);
  };
  Piece first;
  take(first);
  Message message(unpack<size_t>(first));
  const size_t in_first = std::min(message.size(), piece_bytes - sizeof(size_t));
  std::copy_n(first.begin() + sizeof(size_t), in_first, message.begin());
  take(std::span(message).subspan(in_first));
  return message;
}

std::vector<Message> Job::all_gather(std::span<const int32_t> group, const Message& own) {
  if (rank() != group[0]) {
    send(group[0], Channel::setup, own);
    return unpack<std::vector<Message>>(receive(group[0], Channel::setup));
  }
  std::vector<Message> all{own};
  for (const int32_t peer : group.subspan(1)) all.push_back(receive(peer, Channel::setup));
  const Message joined = pack(all);
  for (const int32_t peer : group.subspan(1)) send(peer, Channel::setup, joined);
  return all;
}

std::vector<Message> Job::all_gather(const Message& own) {
  std::vector<int32_t> everyone(size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return all_gather(everyone, own);
}

void Job::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) {
  std::vector<Mpi::Request> requests;
  const auto post = [&](std::span<const Transfer> transfers, auto call) {
    for (const auto& [peer, bytes] : transfers) {
      for (size_t done = 0; done < bytes.size(); done += tensor_piece_bytes) {
        const auto piece = bytes.subspan(done, std::min(tensor_piece_bytes, bytes.size() - done));
        requests.push_back((mpi_.*call)(peer, tag_of(Channel::tensors), piece));
      }
    }
  };
  {
    const auto lock = lock_checked();
    post(receives, &Mpi::receive);
    post(sends, &Mpi::send);
  }
  wait(requests);
}

bool Job::is_complete(Mpi::Request& request) {
  const auto lock = lock_checked();
  try {
    return mpi_.test(request);
  } catch (const Error& error) {
    record_failure(error.what());
    throw;
  }
}

void Job::wait(std::span<Mpi::Request> requests) {
  for (Mpi::Request& request : requests) {
    for (const Clock::time_point start = Clock::now(); !is_complete(request);) {
      if (const Clock::duration waited = Clock::now() - start; waited < spin_time) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / sleep_divisor, longest_sleep));
      }
    }
  }
}

std::unique_lock<std::mutex> Job::lock_checked() const {
  std::unique_lock lock(mutex_);
  check();
  return lock;
}

void Job::check() const {
  if (has_failed_) throw Error(*failure_);
}

void Job::fail(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  record_failure(reason);
}

void Job::listen(std::function<void(const std::string&)> listener) {
  const std::lock_guard lock(listener_mutex_);
  listener_ = std::move(listener);
}

void Job::watch() {
  std::unique_lock lock(mutex_);
  while (!failure_ && !is_leaving_) {
    try {
      for (int32_t peer = 0; peer < size() && !failure_; ++peer) {
        if (members_[peer].inbox) look_at(peer);
      }
    } catch (const Error& error) {
      record_failure(error.what());
    }
    if (launcher_) launcher_->discard_output();
    changed_.wait_for(lock, tick, [this] { return failure_ || is_leaving_; });
  }
  if (failure_) {
    lock.unlock();
    const std::lock_guard listening(listener_mutex_);
    if (listener_) listener_(*failure_);
    return;
  }
  for (int32_t peer = 1; peer < size(); ++peer) signal(peer, Signal::finish);
  failure_ = "the program is exiting.";
  has_failed_ = true;
  lock.unlock();
  mpi_.finalize();
  if (launcher_) launcher_->finish();
  launcher_.reset();
  lock.lock();
  has_left_ = true;
  changed_.notify_all();
}

// Finalizing waits for every rank, so the watch does it, and the process exits without it if one is lost just then.
void Job::leave() {
  if (getpid() != process_) return;  // a fork
  std::unique_lock lock(mutex_);
  if (failure_) return;
  is_leaving_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, time_to_leave, [this] { return has_left_; });
}

void Job::look_at(int32_t peer) {
  static constexpr Signal alive = Signal::alive;
  Member& member = members_[peer];
  const bool is_gone = has_ended(member.process);  // asked first, so that its last words are read
  ++member.num_silent_ticks;
  while (!failure_) {
    Piece& inbox = *member.inbox;
    if (member.listening == nullptr) member.listening = mpi_.receive(peer, tag_of(Channel::watch), inbox);
    if (!mpi_.test(member.listening)) break;
    member.num_silent_ticks = 0;
    if (const auto signal = unpack<Signal>(inbox); signal != alive) {
      obey(peer, signal, unpack<std::string>(std::span(inbox).subspan(sizeof signal)));
    }
  }
  // Rank 0 may be suspended from its terminal for as long as its process is seen to live.
  const bool is_silent = member.num_silent_ticks > max_silent_ticks && (rank() == 0 || !member.process);
  if (is_gone || is_silent) {
    record_failure(
        format_text("{} is lost: {}.", describe(peer), is_gone ? "its process has ended" : "it does not answer"), peer);
  }
  if (!failure_ && mpi_.test(member.beating)) {
    member.beating = mpi_.send(peer, tag_of(Channel::watch), std::as_bytes(std::span(&alive, 1)));
  }
}

void Job::obey(int32_t peer, Signal signal, const std::string& text) {
  if (signal == Signal::failed) return record_failure(format_text("{} has failed: {}", describe(peer), text), peer);
  if (signal == Signal::finish) mpi_.finalize();
  std::_Exit(signal == Signal::finish ? EXIT_SUCCESS : EXIT_FAILURE);
}

// Gives up after a tick: the peer may be lost too.
void Job::signal(int32_t peer, Signal signal, const std::string& text) {
  const Message message = pack(signal, text.substr(0, piece_bytes / 2));
  try {
    Mpi::Request request = mpi_.send(peer, tag_of(Channel::watch), message);
    for (const Clock::time_point start = Clock::now(); !mpi_.test(request) && Clock::now() - start < tick;) {
      std::this_thread::yield();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its own watch will end it
  }
}

void Job::record_failure(const std::string& reason, std::optional<int32_t> lost) {
  if (failure_) return;
  if (rank() > 0) {
    if (lost) {
      std::fprintf(stderr, "error: %s\n", reason.c_str());
    } else {
      signal(0, Signal::failed, reason);
    }
    std::_Exit(EXIT_FAILURE);
  }
  for (int32_t peer = 1; peer < size(); ++peer) {
    if (peer != lost) signal(peer, Signal::abort);
    // One that this process started must end even if it is suspended.
    if (launcher_ && members_[peer].process)
      syscall(SYS_pidfd_send_signal, members_[peer].process->number(), SIGKILL, nullptr, 0);
  }
  failure_ = reason;
  has_failed_ = true;
  changed_.notify_all();
}

}  // namespace tessera
