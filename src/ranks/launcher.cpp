#include "ranks/launcher.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <ranges>
#include <system_error>
#include <tuple>

#include "base/format.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* default_path = "/usr/local/bin:/usr/bin:/bin";
// The last line of the variables.
constexpr std::string_view signature = "Tessera " TESSERA_VERSION;

bool is_mpi_variable(std::string_view entry) { return entry.starts_with("OMPI_") || entry.starts_with("PMIX_"); }

const char* search_path() {
  const char* path = std::getenv("PATH");
  return path != nullptr ? path : default_path;
}

std::vector<std::string> split(std::string_view text, char mark) {
  std::vector<std::string> pieces;
  for (const auto piece : std::views::split(text, mark)) pieces.emplace_back(piece.begin(), piece.end());
  return pieces;
}

// Empty if there is none.
fs::path find_program(std::vector<std::string> folders, std::initializer_list<const char*> names) {
  for (std::string& folder : split(search_path(), ':')) folders.push_back(std::move(folder));
  for (const std::string& folder : folders) {
    for (const char* name : names) {
      const fs::path file = fs::path(folder) / name;
      if (access(file.c_str(), X_OK) == 0 && fs::is_regular_file(file)) return fs::absolute(file);
    }
  }
  return {};
}

// The program, or the shared library, that holds this code.
fs::path own_file() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&own_file), &own);
  const bool is_program = own.dli_fname == nullptr || std::string_view(own.dli_fname) == program_invocation_name;
  return fs::canonical(is_program ? "/proc/self/exe" : own.dli_fname);
}

fs::path find_tessera() {
  if (&has_rank_command != nullptr) return fs::canonical("/proc/self/exe");
  const fs::path folder = own_file().parent_path();
  return find_program({folder, folder / "bin", folder / ".." / "bin"}, {"tessera"});
}

// Shared memory alone carries the ranks' messages, and no other machine is involved. With recovery, mpirun outlives a
// lost rank; its own end would abort this process before that has failed its requests.
std::vector<std::string> mpirun_arguments(const fs::path& mpirun, const fs::path& program, int32_t num_ranks) {
  std::vector<std::string> words = split(
      format_text("-np {0} --host localhost:{0} --oversubscribe --bind-to none --allow-run-as-root --enable-recovery "
                  "--mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none "
                  "--mca oob_tcp_if_include lo --mca plm_rsh_agent false",
                  num_ranks),
      ' ');
  words.insert(words.begin(), mpirun);
  words.insert(words.end(), {program, std::string(rank_command)});
  return words;
}

// Without Slurm's variables, which would send mpirun to the allocation's other machines.
std::vector<std::string> mpirun_environment() {
  std::vector<std::string> entries{format_text("PATH={}", search_path())};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("SLURM_") && !text.starts_with("PATH=")) entries.emplace_back(text);
  }
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

// In a session of its own, so that Ctrl-C reaches rank 0 alone.
pid_t spawn(std::vector<std::string> arguments, std::vector<std::string> environment, int input, int output) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, arguments[0].c_str(), &files, &attributes, pointers_to(arguments).data(),
                                pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) fail("cannot run {}: {}.", arguments[0], std::generic_category().message(error));
  return pid;
}

// The numbers in a folder of /proc/PID. Empty if the process has ended.
std::vector<int> numbers_in(pid_t pid, std::string_view folder) {
  std::vector<int> numbers;
  std::error_code ended;
  for (fs::directory_iterator entry(format_text("/proc/{}/{}", pid, folder), ended);
       !ended && entry != fs::directory_iterator(); entry.increment(ended)) {
    numbers.push_back(std::stoi(entry->path().filename()));
  }
  return numbers;
}

// Zero if the kernel does not list them.
int32_t count_children(pid_t pid) {
  int32_t count = 0;
  for (const int thread : numbers_in(pid, "task")) {
    std::ifstream children(format_text("/proc/{}/task/{}/children", pid, thread));
    for (pid_t child = 0; children >> child;) ++count;
  }
  return count;
}

// mpirun listens on every interface for daemons that it will never start, and no option stops it. So its listeners are
// borrowed and tied to loopback, where the system lets a parent do that.
void confine_listeners(pid_t mpirun) {
  constexpr std::string_view loopback = "lo";
  const Descriptor process(static_cast<int>(syscall(SYS_pidfd_open, mpirun, 0)));
  for (const int number : numbers_in(mpirun, "fd")) {
    const Descriptor file(static_cast<int>(syscall(SYS_pidfd_getfd, process.number(), number, 0)));
    int listens = 0;
    socklen_t size = sizeof listens;
    if (getsockopt(file.number(), SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    setsockopt(file.number(), SOL_SOCKET, SO_BINDTODEVICE, loopback.data(), loopback.size());
  }
}

}  // namespace

std::optional<int32_t> launched_rank() {
  const char* rank = std::getenv("PMIX_RANK");
  if (rank == nullptr) return std::nullopt;
  return static_cast<int32_t>(std::strtol(rank, nullptr, 10));
}

void lend_rank() {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (is_mpi_variable(*entry)) std::puts(*entry);
  }
  std::puts(std::string(signature).c_str());
  std::fflush(stdout);
  // Under another name, so that a list of processes shows each rank once. If rank 0 ends without `finish`, mpirun
  // ends the others, even those that are still waiting for it in MPI_Init.
  execl("/bin/sh", "sh", "-c", "read line || kill $PPID", nullptr);
  std::_Exit(EXIT_FAILURE);
}

Launcher::Launcher() : mpirun_(find_program({}, {"mpirun.openmpi", "mpirun"})), program_(find_tessera()) {
  if (const char* count = std::getenv("SLURM_STEP_NUM_TASKS"); count != nullptr && std::string_view(count) != "1") {
    fail("Slurm has started {} tasks that MPI cannot join. Use srun --mpi=pmix.", count);
  }
  if (mpirun_.empty())
    fail("--tp and --pp need Open MPI, but mpirun is not on PATH. Install it: apt install openmpi-bin.");
  if (program_.empty())
    fail("the other ranks run the program `tessera`, which is neither beside this one nor on PATH. Add its folder.");
}

Launcher::~Launcher() {
  input_.reset();
  if (pid_ != 0) waitpid(pid_, nullptr, 0);
}

void Launcher::finish() const { std::ignore = write(input_->number(), "\n", 1); }

void Launcher::start(int32_t num_ranks) {
  const auto make_pipe = [](std::optional<Descriptor>& reading, std::optional<Descriptor>& writing) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) fail("cannot start the ranks: {}.", std::generic_category().message(errno));
    reading.emplace(ends[0]);
    writing.emplace(ends[1]);
  };
  {
    std::optional<Descriptor> its_input, its_output;
    make_pipe(its_input, input_);
    make_pipe(output_, its_output);
    pid_ = spawn(mpirun_arguments(mpirun_, program_, num_ranks), mpirun_environment(), its_input->number(),
                 its_output->number());
  }
  take_variables();
  confine_listeners(pid_);
  fcntl(output_->number(), F_SETFL, O_NONBLOCK);
}

// A rank that is missing may be yet to start, unless their number has stopped growing.
std::jthread Launcher::guard_start(int32_t num_ranks) const {
  return std::jthread([mpirun = pid_, num_ranks](const std::stop_token& stop) {
    constexpr std::chrono::seconds between_looks(3);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    const auto has_started = [&] { return stop.stop_requested(); };
    for (int32_t before = 0; !stopped.wait_for(lock, stop, between_looks, has_started);) {
      const int32_t count = count_children(mpirun);
      if (count > 0 && count < num_ranks && count <= before) {
        std::fputs("error: a rank is lost: its process ended while the ranks were starting.\n", stderr);
        std::_Exit(EXIT_FAILURE);
      }
      before = count;
    }
  });
}

void Launcher::take_variables() {
  std::string text;
  for (size_t last = text.npos; last == text.npos || text.find('\n', last + 1) == text.npos;
       last = text.find("\nTessera ")) {
    char piece[4096];
    const ssize_t count = read(output_->number(), piece, sizeof piece);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      fail("{} could not start `{} {}`. Check that it is Open MPI's, version 4 or later. It said: {:.600}",
           mpirun_.string(), program_.string(), rank_command, text);
    }
    text.append(piece, count);
  }
  const std::vector<std::string> lines = split(text, '\n');
  if (std::ranges::count(lines, signature) == 0) {
    fail("{} is not {}, as this library is. Put that version's program first on PATH.", program_.string(), signature);
  }
  for (const std::string& line : lines) {
    if (!is_mpi_variable(line)) continue;
    const std::string name = line.substr(0, line.find('='));
    if (std::getenv(name.c_str()) == nullptr) variables_.push_back(name);
    setenv(name.c_str(), line.c_str() + std::min(name.size() + 1, line.size()), 1);
  }
}

void Launcher::restore_environment() const {
  for (const std::string& name : variables_) unsetenv(name.c_str());
}

void Launcher::discard_output() const {
  for (char piece[4096]; read(output_->number(), piece, sizeof piece) > 0;) {
  }
}

}  // namespace tessera
