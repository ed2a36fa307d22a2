#include "cpu/machine.h"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "base/workspace.h"

namespace tessera::cpu {
namespace {

using std::filesystem::path;

// The number after the word `key`, or without a key the first word. Nothing if the file is missing or says "max".
std::optional<int64_t> read_number(const path& file, std::string_view key = {}) {
  std::ifstream stream(file);
  for (std::string word; word != key && stream >> word;) {
  }
  int64_t number = 0;
  return stream >> number ? std::optional(number) : std::nullopt;
}

// The process's cgroup and its ancestors, since a limit on any of them applies. Version 2 has the controller "". In a
// container the deeper folders may not exist.
std::vector<path> cgroup_folders(const path& root, const std::string& controller) {
  std::vector<path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string id, names, group;
       std::getline(stream, id, ':') && std::getline(stream, names, ':') && std::getline(stream, group);) {
    if (("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / controller);
    for (const path& part : path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

struct MemoryFiles {
  const char* controller;
  const char* limit;
  const char* usage;
  const char* active_cache;  // keys of memory.stat
  const char* inactive_cache;
};

constexpr MemoryFiles memory_files[] = {
    {"", "memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"}};

}  // namespace

int usable_cores(const path& root) {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  };
  for (const path& folder : cgroup_folders(root, "")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    limit(quota, period);
  }
  for (const path& folder : cgroup_folders(root, "cpu")) {
    limit(read_number(folder / "cpu.cfs_quota_us").value_or(0), read_number(folder / "cpu.cfs_period_us").value_or(0));
  }
  return static_cast<int>(cores);
}

int64_t available_memory_bytes(const path& root) {
  // A bare chroot has no /proc.
  const std::optional<int64_t> kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const MemoryFiles& files : memory_files) {
    for (const path& folder : cgroup_folders(root, files.controller)) {
      const std::optional<int64_t> limit = read_number(folder / files.limit);
      if (!limit) continue;
      const int64_t cache = read_number(folder / "memory.stat", files.active_cache).value_or(0) +
                            read_number(folder / "memory.stat", files.inactive_cache).value_or(0);
      const int64_t used = std::max<int64_t>(read_number(folder / files.usage).value_or(0) - cache, 0);
      bytes = std::min(bytes, std::max<int64_t>(*limit - used, 0));
    }
  }
  return bytes;
}

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool enable_amx() {
#ifdef __x86_64__
  constexpr unsigned bf16_tiles_and_int8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int request_permission = 0x1023, tile_data = 18;  // headers before Linux 5.16 have no names for these
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & bf16_tiles_and_int8) == bf16_tiles_and_int8 &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

}  // namespace tessera::cpu
