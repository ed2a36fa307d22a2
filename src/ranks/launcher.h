// Starts the other ranks on this machine, with this process as rank 0.
//
// mpirun runs `tessera rank` as every rank. The first of those prints the variables by which MPI would know it, and
// idles; this process initializes MPI in its place. So it keeps its own terminal, signals and exit status, and may be
// any program that uses the library.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "checkpoint/descriptor.h"

namespace tessera {

// The hidden command.
inline constexpr std::string_view rank_command = "rank";
// Defined only by the program that has it, which so finds itself under any name.
[[gnu::weak]] extern const bool has_rank_command;

// Set if mpirun or Slurm started this process.
std::optional<int32_t> launched_rank();

// What `tessera rank` does as rank 0.
[[noreturn]] void lend_rank();

class Launcher {
 public:
  // Throws an Error if either program is missing.
  Launcher();
  // Waits for mpirun, if it was started. That kills the ranks unless `finish` has been called.
  ~Launcher();

  const std::filesystem::path& mpirun() const { return mpirun_; }

  // Leaves rank 0's variables in the environment.
  void start(int32_t num_ranks);
  // MPI_Init waits for ever for a rank that has died, and nothing interrupts it. So while the result lives, the loss of
  // a rank ends this process.
  std::jthread guard_start(int32_t num_ranks) const;
  // Takes the variables out again, or a child of this process would pass for a rank.
  void restore_environment() const;
  // Must be called now and then, or mpirun would block on what the ranks print.
  void discard_output() const;
  // Every rank has finalized MPI.
  void finish() const;

 private:
  void take_variables();

  std::filesystem::path mpirun_;
  std::filesystem::path program_;
  pid_t pid_ = 0;
  std::optional<Descriptor> input_;  // the idle process ends when this is closed
  std::optional<Descriptor> output_;
  std::vector<std::string> variables_;
};

}  // namespace tessera
