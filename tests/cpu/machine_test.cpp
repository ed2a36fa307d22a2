// How the CPU back end uses its machine: paths, threads, memory and cgroup limits.
#include "cpu/machine.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <latch>
#include <set>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/thread_pool.h"

namespace tessera::cpu {
namespace {

using namespace std::chrono_literals;

template <class Action>
testing::AssertionResult refuses(const Action& action, std::string_view words) {
  try {
    action();
  } catch (const Error& error) {
    return testing::AssertionResult(std::string_view(error.what()).find(words) != std::string_view::npos)
           << error.what();
  }
  return testing::AssertionFailure() << "it was accepted";
}

#ifdef __x86_64__
// A sandbox may list AMX and yet refuse the request for it.
TEST(CpuBackend, TheBestPathIsTheOneThatLinuxLists) {
  std::ifstream file("/proc/cpuinfo");
  const std::set<std::string> flags{std::istream_iterator<std::string>(file), {}};
  std::string_view expected = "portable";
  for (const auto& [flag, path] : {std::pair{"avx2", "avx2"},
                                   {"avx512bw", "avx512bw"},
                                   {"avx512_vnni", "avx512"},
                                   {"avx512_bf16", "avx512bf16"},
                                   {"amx_int8", "amx"}}) {
    if (!flags.contains(flag) || (path == name_of(CpuPath::amx) && syscall(SYS_arch_prctl, 0x1023, 18) != 0)) break;
    expected = path;
  }
  EXPECT_EQ(name_of(best_cpu_path()), expected);
}
#endif

TEST(CpuBackend, TheEnvironmentChoosesAPathOrIsRefused) {
  setenv("TESSERA_CPU_PATH", "portable", 1);
  EXPECT_EQ(make_cpu_backend(3)->info().name, "CPU (portable, 3 threads)");
  setenv("TESSERA_CPU_PATH", "sse\n", 1);
  EXPECT_TRUE(refuses([] { make_cpu_backend(1); }, R"(TESSERA_CPU_PATH is "sse\n")"));
  unsetenv("TESSERA_CPU_PATH");
  EXPECT_EQ(make_cpu_backend(1)->info().name, "CPU (" + std::string(name_of(fastest_cpu_path())) + ", 1 thread)");
}

TEST(CpuBackend, RefusesWhatItCannotDo) {
  EXPECT_TRUE(refuses([] { make_cpu_backend(-1); }, "--threads is -1"));
  EXPECT_TRUE(refuses([] { make_cpu_backend(max_cpu_threads + 1); }, "from 1 to 1024"));
  const auto backend = make_cpu_backend(1, CpuPath::portable);
  EXPECT_TRUE(refuses([&] { backend->scratch_bytes({.heads = {1, 1, 514}}); }, "size 514"));
  EXPECT_TRUE(refuses([&] { backend->allocate(int64_t{1} << 60); }, "cannot reserve"));
}

TEST(CpuBackend, UntouchedMemoryCostsNothing) {
  constexpr int64_t bytes = int64_t{1} << 30;
  const auto backend = make_cpu_backend(1, CpuPath::portable);
  const Buffer buffer = backend->allocate(bytes);
  buffer.get()[bytes / 2] = std::byte{1};
  std::vector<unsigned char> pages(bytes / sysconf(_SC_PAGESIZE));
  ASSERT_EQ(mincore(buffer.get(), bytes, pages.data()), 0);
  const auto num_resident = std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
  EXPECT_GT(num_resident, 0);
  EXPECT_LT(num_resident, std::ssize(pages) / 100);
}

TEST(CpuBackend, ACacheIsSpentOneSmallPageAtATime) {
  constexpr int64_t bytes = 64 << 20;
  const auto backend = make_cpu_backend(1, CpuPath::portable);
  const Buffer buffer = backend->allocate_cache(bytes);
  for (int i = 0; i < 8; ++i) buffer.get()[i * bytes / 8] = std::byte{1};
  std::vector<unsigned char> pages(bytes / sysconf(_SC_PAGESIZE));
  ASSERT_EQ(mincore(buffer.get(), bytes, pages.data()), 0);
  EXPECT_EQ(std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; }), 8);
}

TEST(ThreadPool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  for (const int num_threads : {1, 2, 33}) {
    ThreadPool pool(num_threads);
    std::vector<int> runs(50), expected(50);
    std::vector<int64_t> tasks_by_thread(num_threads);  // not atomic: a thread's number is its own
    int64_t total = 0;
    for (int job = 0; job < 2000; ++job) {
      const int num_tasks = job * 7 % 50;
      pool.run(num_tasks, [&](int64_t task, int thread) {
        ++runs.at(task);
        ++tasks_by_thread.at(thread);
      });
      for (int task = 0; task < num_tasks; ++task) ++expected[task];
      total += num_tasks;
      ASSERT_EQ(runs, expected);
    }
    for (const int64_t count : tasks_by_thread) total -= count;
    EXPECT_EQ(total, 0);
  }
}

// Whether every other thread of this process is blocked. A spinning one is always runnable.
bool others_asleep() {
  return std::ranges::all_of(std::filesystem::directory_iterator("/proc/self/task"), [](const auto& task) {
    std::string id, name, state;
    std::ifstream(task.path() / "stat") >> id >> name >> state;
    return id == std::to_string(gettid()) || state == "S";
  });
}

TEST(ThreadPool, IdleWorkersSleepAndAllWakeAgain) {
  ThreadPool pool(4);
  for (int round = 0; round < 3; ++round) {
    for (int tries = 0; !others_asleep(); ++tries) {
      ASSERT_LT(tries, 6000) << "a worker never went to sleep";
      std::this_thread::sleep_for(5ms);
    }
    std::latch everyone(4);
    std::atomic<int> num_done = 0;
    pool.run(4, [&](int64_t, int thread) {
      everyone.arrive_and_wait();
      if (thread != 0) std::this_thread::sleep_for(5ms);  // long enough that the caller sleeps too
      ++num_done;
    });
    ASSERT_EQ(num_done, 4);
  }
}

class Machine : public testing::Test {
 protected:
  Machine() { write("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:  8000 kB\n"); }
  ~Machine() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  static int affinity() {
    cpu_set_t mask;
    sched_getaffinity(0, sizeof mask, &mask);
    return CPU_COUNT(&mask);
  }

  const std::filesystem::path root_ = testing::TempDir() + "tessera-machine-" + std::to_string(getpid());
};

TEST_F(Machine, WithoutLimitsAllIsUsable) {
  write("proc/self/cgroup", "0::/a\n");
  write("sys/fs/cgroup/a/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/a/memory.max", "max\n");
  EXPECT_EQ(usable_cores(root_), affinity());
  EXPECT_EQ(available_memory_bytes(root_), 8000 * 1024);
}

TEST_F(Machine, AChrootWithoutProcStillHasCoresAndMemory) {
  EXPECT_EQ(usable_cores(root_ / "empty"), affinity());
  EXPECT_GT(available_memory_bytes(root_ / "empty"), 0);
}

TEST_F(Machine, AffinityLimitsCores) {
  std::thread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_cores(root_), 1);
  }).join();
}

TEST_F(Machine, TheTightestVersion2AncestorApplies) {
  write("proc/self/cgroup", "0::/a/b\n");
  write("sys/fs/cgroup/a/b/cpu.max", "150000 100000\n");
  EXPECT_EQ(usable_cores(root_), std::min(affinity(), 2));
  write("sys/fs/cgroup/a/cpu.max", "20000 100000\n");
  EXPECT_EQ(usable_cores(root_), 1);
  write("sys/fs/cgroup/a/b/memory.max", "7000\n");
  write("sys/fs/cgroup/a/memory.max", "5000\n");
  write("sys/fs/cgroup/a/memory.current", "4000\n");
  write("sys/fs/cgroup/a/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(available_memory_bytes(root_), 1300);
  write("sys/fs/cgroup/a/memory.current", "6000\n");
  EXPECT_EQ(available_memory_bytes(root_), 0);
}

TEST_F(Machine, AVersion1ContainerSeesItsGroupAtTheTop) {
  write("proc/self/cgroup", "5:cpuset:/x\n4:memory:/docker/c\n3:cpu,cpuacct:/docker/c\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(usable_cores(root_), affinity());
  EXPECT_EQ(available_memory_bytes(root_), 8000 * 1024);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(usable_cores(root_), 1);
  EXPECT_EQ(available_memory_bytes(root_), 3500);
}

}  // namespace
}  // namespace tessera::cpu
